//! Each driver cancels and terminates by the id that it got at login, while its target holds the only connection.

use super::driver::{Driver, Kind};
use crate::harness::{Database, Riprap};

super::for_each_driver!(the_id_from_the_login_stands_for_the_client:
    psycopg Psycopg, asyncpg Asyncpg, node_postgres_and_knex NodePostgres, jdbc Jdbc);

async fn the_id_from_the_login_stands_for_the_client(kind: Kind) {
    let db = Database::shared().await;
    let body = "BEGIN RAISE NOTICE ''running''; PERFORM pg_sleep(600); END";
    db.run(&format!("CREATE FUNCTION announce_and_sleep() RETURNS void LANGUAGE plpgsql AS '{body}'")).await;
    let riprap = Riprap::start(&db, "max_connections = 1").await;
    Driver::start(kind, db.via(&riprap)).await.tell("signal").await;
    db.wait_for_backends(0, "wait_event = 'PgSleep'").await;
}
