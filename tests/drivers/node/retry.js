// The retry loop for node-postgres, as docs/drivers.md gives it.

import { setTimeout as sleep } from "node:timers/promises";

const TRANSIENT = /^(08|40001|40P01|53|55P03|57P|ECONN)/;
const CLAIM = "INSERT INTO done (key) VALUES ($1) ON CONFLICT DO NOTHING";

/**
 * @param {import("pg").Pool} pool
 * @param {string} key
 * @param {(db: import("pg").PoolClient) => Promise<unknown>} work
 */
export async function once(pool, key, work) {
  for (let attempt = 0; ; attempt++) {
    let db;
    let broken = false;
    try {
      db = await pool.connect();
      await db.query("BEGIN");
      if ((await db.query(CLAIM, [key])).rowCount) await work(db);
      await db.query("COMMIT");
      return;
    } catch (error) {
      await db?.query("ROLLBACK").catch(() => (broken = true));
      if (attempt === 9 || !(broken || TRANSIENT.test(error.code))) throw error;
    } finally {
      db?.release(broken);
    }
    await sleep(50 * (1 + Math.random()) * 2 ** attempt);
  }
}
