//! The retry loops in the docs do each piece of work exactly once, whatever happens to the server.

use super::driver::{Driver, Kind};
use super::{DOCS, signals_sent};
use crate::harness::{Postgres, REPORTING, Relay, Riprap, wait_until};

pub const DONE: &str = "CREATE TABLE done (key text PRIMARY KEY);";

/// It has no key, so work that ran twice is there twice. Its commits wait for an advisory lock.
pub const LEDGER: &str = "
    CREATE TABLE ledger (key text);
    CREATE FUNCTION gate() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN PERFORM pg_advisory_xact_lock(1); RETURN NULL; END';
    CREATE CONSTRAINT TRIGGER gate AFTER INSERT ON ledger INITIALLY DEFERRED
        FOR EACH ROW EXECUTE FUNCTION gate()";

#[test]
fn docs_give_the_loops_that_are_tested() {
    let files = [
        include_str!("../../drivers/python/psycopg_retry.py"),
        include_str!("../../drivers/python/asyncpg_retry.py"),
        include_str!("../../drivers/python/sqlalchemy_retry.py"),
        include_str!("../../drivers/node/retry.js"),
        include_str!("../../drivers/java/Retry.java"),
        include_str!("rust/retry.rs"),
    ];
    for file in files {
        let (title, code) = file.split_once("\n\n").unwrap();
        assert!(DOCS.contains(&format!("\n{code}```\n")), "docs/drivers.md differs from: {title}");
    }
    assert!(DOCS.contains(DONE));
}

super::for_each_driver!(loop_works_exactly_once_over_a_crash_and_lost_commits);

async fn loop_works_exactly_once_over_a_crash_and_lost_commits(kind: Kind) {
    let mut server = Postgres::new().await;
    let db = server.database().await;
    db.run(&format!("{DONE} {LEDGER}")).await;
    let network = Relay::to(&db).await;
    let riprap = Riprap::start(&network, &format!("{REPORTING}\noutage_timeout = '100ms'")).await;
    let mut driver = Driver::start(kind, db.via(&riprap)).await;
    let mut blocker = db.admin().await;
    let committing = "wait_event = 'advisory'";

    // The commit's answer is lost, and it goes through only after the retry has begun.
    blocker.run("BEGIN; SELECT pg_advisory_xact_lock(1)").await;
    tokio::join!(driver.tell("record committed"), async {
        db.wait_for_backends(1, committing).await;
        network.cut();
        db.wait_for_backends(1, "wait_event = 'transactionid'").await;
        blocker.run("ROLLBACK").await;
    });
    let unknown = signals_sent(&riprap, "outcome_unknown").await;
    assert!(unknown > 0.0);

    // The same signal, but this commit never goes through.
    blocker.run("BEGIN; SELECT pg_advisory_xact_lock(1)").await;
    tokio::join!(driver.tell("record dropped"), async {
        db.wait_for_backends(1, committing).await;
        db.terminate_backends().await;
        blocker.run("ROLLBACK").await;
    });
    assert!(signals_sent(&riprap, "outcome_unknown").await > unknown);

    // The crash comes after the claim and before the work, and lasts longer than `outage_timeout`.
    blocker.run("BEGIN; LOCK ledger").await;
    let lost = signals_sent(&riprap, "transaction_lost").await;
    let crash = async {
        db.wait_for_backends(1, "wait_event_type = 'Lock'").await;
        server.crash().await;
        let refused = async || signals_sent(&riprap, "unavailable").await > 0.0;
        wait_until("a retry to find no server", refused).await;
        server.start().await;
    };
    tokio::join!(driver.tell("record interrupted"), crash);
    assert!(signals_sent(&riprap, "transaction_lost").await > lost);

    driver.tell("record later").await;
    let ledger = db.value("SELECT string_agg(key, ' ' ORDER BY key) FROM ledger").await;
    assert_eq!(ledger, "committed dropped interrupted later");

    db.run("DROP TABLE ledger").await;
    assert_eq!(driver.ask("record impossible").await, "42P01");
}
