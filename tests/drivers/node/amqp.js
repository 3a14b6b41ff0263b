// amqplib, playing the part that tests/e2e/amqp/clients/mod.rs describes.

import amqp from "amqplib";

const { AMQP_URL: url, AMQP_QUEUE: queue, AMQP_QUEUE_TYPE: type } = process.env;

const connection = await amqp.connect(url);
const channel = await connection.createConfirmChannel();
await channel.assertQueue(queue, { arguments: { "x-queue-type": type } });
for (const body of ["poison", "invalid", "flaky", "good"]) {
  channel.sendToQueue(queue, Buffer.from(body), { persistent: true });
}
await channel.waitForConfirms();

let left = 8;
await channel.prefetch(1);
await channel.consume(queue, async (message) => {
  const body = message.content.toString();
  const attempt = message.properties.headers?.["x-riprap-attempt"] ?? 1;
  console.log(`got ${body} ${attempt}`);
  if (body === "poison" || (body === "flaky" && attempt === 1)) {
    channel.nack(message);
  } else if (body === "invalid") {
    channel.reject(message, false);
  } else {
    channel.ack(message);
  }
  if (--left === 0) {
    // Closing only the connection could overtake the channel's last frames.
    await channel.close();
    await connection.close();
  }
});
