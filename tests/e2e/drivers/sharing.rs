//! Each driver's own checks, with eight tenants on three server connections.

use super::driver::{Driver, Kind};
use crate::harness::{Database, Riprap};

/// A client sees only its tenant's notes, so a setting that strays shows in every count.
const SCHEMA: &str = "
    CREATE TABLE notes (
        id serial PRIMARY KEY,
        tenant int DEFAULT current_setting('app.tenant')::int,
        body text
    );
    CREATE POLICY own ON notes USING (tenant = current_setting('app.tenant')::int);
    ALTER TABLE notes ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
    CREATE TABLE scratch (tenant int, n int);
    CREATE TYPE mood AS ENUM ('calm');
    CREATE FUNCTION announce_and_sleep() RETURNS void LANGUAGE plpgsql
        AS 'BEGIN RAISE NOTICE ''running''; PERFORM pg_sleep(600); END'";

super::for_each_driver!(clients_keep_their_sessions_on_a_small_pool);

async fn clients_keep_their_sessions_on_a_small_pool(kind: Kind) {
    let db = Database::shared().await;
    db.run(SCHEMA).await;
    let riprap = Riprap::start(&db, "max_connections = 3").await;

    Driver::start(kind, db.via(&riprap)).await.tell("share").await;

    let notes = "SELECT array_agg(n) FROM (SELECT count(*) AS n FROM notes GROUP BY tenant) AS t";
    assert_eq!(db.admin().await.value(notes).await, "{10,10,10,10,10,10,10,10}");
}
