// Uses riprap's console with node-postgres, as tests/e2e/drivers/console.rs describes.

import assert from "node:assert/strict";
import pg from "pg";

const db = new pg.Client();
await db.connect();
await assert.rejects(db.query("SHOW nonsense"), { code: "42601" });
const [stats, clients] = await db.query("SHOW STATS; SHOW CLIENTS");
const holder = (await db.query({ name: "clients", text: "SHOW CLIENTS" })).rows[0];
assert.equal(holder.id, clients.rows[0].id);
await db.query(`KILL_CLIENT ${holder.id}`);
await db.end();
console.log(stats.rows[0].total_sent, holder.application_name, holder.held_seconds >= 0);
