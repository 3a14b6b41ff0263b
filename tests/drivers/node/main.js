// node-postgres and its pool, obeying the commands that tests/e2e/drivers/driver.rs describes.

import assert from "node:assert/strict";
import { once as event } from "node:events";
import { createInterface } from "node:readline";
import knex from "knex";
import pg from "pg";
import { once } from "./retry.js";

const pool = new pg.Pool();
// Without listeners, a connection that closes ends the process.
pool.on("error", console.error).on("connect", (db) => db.on("error", console.error));

async function open(settings) {
  const db = new pg.Client(settings);
  await db.connect();
  return db;
}

async function row(db, query, values) {
  return Object.values((await db.query(query, values)).rows[0]);
}

async function tenant(db, n) {
  await db.query("SELECT set_config('app.tenant', $1, false)", [n]);
  // Each client parses this name once, and each with its own text.
  const named = { name: "add", text: `SELECT ${n} + $1, current_setting('application_name')` };
  for (let turn = 0; turn < 10; turn++) {
    assert.deepEqual(await row(db, named, [turn]), [n + turn, `app${n}`]);
    await db.query("INSERT INTO notes (body) VALUES ($1)", [`note ${turn}`]);
  }

  await db.query("BEGIN");
  await db.query("SET app.tenant = '0'");
  await assert.rejects(db.query("SELECT 1 / $1", [0]), { code: "22012" });
  assert.equal((await db.query("COMMIT")).command, "ROLLBACK");

  // With `rows`, the portal is read a page at a time, with Flush and no Sync in between.
  const { rows } = await db.query({ text: "SELECT tenant FROM notes", rows: 3 });
  assert.deepEqual(rows, Array(10).fill({ tenant: n }));
}

async function sessions(a, b) {
  await a.query("CREATE TEMP TABLE mine AS SELECT 1");
  await assert.rejects(b.query("TABLE mine"), { code: "42P01" });
  assert.deepEqual(await row(a, "TABLE mine"), [1]);

  await a.query("LISTEN news");
  const [[news]] = await Promise.all([event(a, "notification"), b.query("NOTIFY news, 'hello'")]);
  assert.equal(news.payload, "hello");

  const hasty = await open({ statement_timeout: 50 });
  await assert.rejects(hasty.query("SELECT pg_sleep(600)"), { code: "57014" });
  await hasty.end();
}

const commands = {
  async share() {
    const numbers = [1, 2, 3, 4, 5, 6, 7, 8];
    const clients = await Promise.all(numbers.map((n) => open({ application_name: `app${n}` })));
    await Promise.all(clients.map((db, index) => tenant(db, index + 1)));
    const echoes = await Promise.all(numbers.map((n) => row(pool, "SELECT $1::int", [n])));
    assert.deepEqual(echoes.flat(), numbers);
    await sessions(...clients);
    await Promise.all(clients.map((db) => db.end()));
  },
  async signal() {
    // On a timeout, knex opens a connection and calls pg_cancel_backend($1) there.
    const builder = knex({ client: "pg", connection: {}, pool: { min: 1, max: 1 } });
    await builder.raw("SELECT 1");
    const slow = builder.raw("SELECT pg_sleep(600)").timeout(200, { cancel: true });
    await assert.rejects(slow, { name: "KnexTimeoutError" });
    await builder.raw("SELECT 1");
    await builder.destroy();

    const [caller, target] = [await open(), await open()];
    // The socket closes after the query's error, which the client reports as another.
    target.on("error", () => {});
    const ended = assert.rejects(target.query("SELECT announce_and_sleep()"), { code: "57P01" });
    await event(target, "notice");
    assert.deepEqual(await row(caller, `SELECT pg_terminate_backend(${target.processID})`), [true]);
    await ended;
  },
  connect: async (database) => (await open({ database })).end(),
  async transact(sql) {
    const db = await pool.connect();
    try {
      await db.query("BEGIN");
      await db.query(sql);
      await db.query("COMMIT");
    } catch (error) {
      await db.query("ROLLBACK").catch(console.error);
      throw error;
    } finally {
      db.release();
    }
  },
  record: (key) => once(pool, key, (db) => db.query("INSERT INTO ledger VALUES ($1)", [key])),
};

for await (const line of createInterface({ input: process.stdin })) {
  const [name, ...words] = line.split(" ");
  try {
    await commands[name](words.join(" "));
    console.log("ok");
  } catch (error) {
    console.error(error);
    console.log(error instanceof pg.DatabaseError ? error.code : "error");
  }
}
process.exit();
