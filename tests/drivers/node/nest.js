// NestJS, playing the part that tests/e2e/amqp/clients/frameworks.rs describes.

import "reflect-metadata";
import { Controller, Module } from "@nestjs/common";
import { NestFactory } from "@nestjs/core";
import { ClientProxyFactory, EventPattern, Transport } from "@nestjs/microservices";
import { lastValueFrom, tap } from "rxjs";

const { AMQP_URL: url, AMQP_QUEUE: queue, AMQP_QUEUE_TYPE: type } = process.env;
const queueOptions = { durable: true, arguments: { "x-queue-type": type } };

const seen = [];
class Orders {
  async handle(body) {
    console.log(`got ${body}`);
    const isFirst = !seen.includes(body);
    seen.push(body);
    if (body === "poison" || (body === "flaky" && isFirst)) throw new Error(body);
  }
}
class AppModule {}

// Node has no decorator syntax.
const handle = Object.getOwnPropertyDescriptor(Orders.prototype, "handle");
EventPattern("order")(Orders.prototype, "handle", handle);
Controller()(Orders);
Module({ controllers: [Orders] })(AppModule);

// The recipe.
const app = await NestFactory.createMicroservice(AppModule, {
  transport: Transport.RMQ,
  options: { urls: [url], queue, queueOptions, noAck: false, prefetchCount: 10 },
});
app.useGlobalInterceptors({
  intercept(context, next) {
    const rmq = context.switchToRpc().getContext();
    const [channel, message] = [rmq.getChannelRef(), rmq.getMessage()];
    const settle = { complete: () => channel.ack(message), error: () => channel.nack(message) };
    return next.handle().pipe(tap(settle));
  },
});
await app.listen();

// The test.
const options = { urls: [url], queue, queueOptions, persistent: true };
const client = ClientProxyFactory.create({ transport: Transport.RMQ, options });
for (const body of ["poison", "flaky", "good"]) {
  await lastValueFrom(client.emit("order", body));
}
