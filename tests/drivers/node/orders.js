// Places orders with knex, and prints the lines that scripts/stacks/programs.py describes.

import { setTimeout as sleep } from "node:timers/promises";
import knex from "knex";

const PRODUCTS = 8;
const db = knex({ client: "pg", connection: {} });

async function createTables() {
  for (const name of ["orders", "receipts"]) {
    await db.schema.createTable(name, (table) => {
      table.increments();
      table.text("key");
      table.timestamps(true, true);
    });
  }
  await db.schema.createTable("items", (table) => {
    table.increments();
    table.integer("order_id").references("orders.id");
    table.integer("product");
  });
  await db.schema.createTable("stock", (table) => {
    table.increments();
    table.integer("quantity");
  });
  await db("stock").insert(Array.from({ length: PRODUCTS }, () => ({ quantity: 0 })));
}

function placeOrder(key) {
  const product = 1 + Math.floor(Math.random() * PRODUCTS);
  return db.transaction(async (transaction) => {
    const [order] = await transaction("orders").insert({ key }).returning("*");
    const item = { order_id: order.id, product };
    const items = await transaction("items").insert([item, item]).returning("id");
    await transaction("stock").where({ id: product }).decrement("quantity");
    return [order.created_at.getTime(), order.id, ...items.map(({ id }) => id)];
  });
}

async function saveReceipt(key) {
  const [receipt] = await db("receipts").insert({ key }).returning(["id", "created_at"]);
  return [receipt.created_at.getTime(), receipt.id];
}

async function attempt(work, key) {
  try {
    console.log(["ok", key, ...(await work(key))].join(" "));
  } catch (error) {
    const message = `${error.message} ${error.detail ?? ""}`.replace(/\s+/g, " ");
    console.log(`error ${key} ${error.code} ${message}`);
    await sleep(100);
  }
}

async function write(writer) {
  for (let n = 0; !process.stdin.readableEnded; n++) {
    await attempt(placeOrder, `order-${writer}-${n}`);
    await attempt(saveReceipt, `receipt-${writer}-${n}`);
  }
}

await createTables();
process.stdin.resume();
await Promise.all(Array.from({ length: Number(process.argv[2]) }, (_, writer) => write(writer)));
await db.destroy();
