//! The retry loops in the docs do each piece of work exactly once, whatever befalls the server.

use super::driver::{Driver, Kind};
use super::{DOCS, signals_sent};
use crate::harness::{Postgres, Relay, Riprap, wait_until};

const DONE: &str = "CREATE TABLE done (key text PRIMARY KEY);";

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
        assert!(
            DOCS.contains(&format!("\n{code}```\n")),
            "docs/drivers.md differs from: {title}"
        );
    }
    assert!(DOCS.contains(DONE));
}

super::for_each_driver!(loop_works_exactly_once_over_a_crash_and_lost_commits);

async fn loop_works_exactly_once_over_a_crash_and_lost_commits(kind: Kind) {
    let mut server = Postgres::new().await;
    let db = server.database().await;
    // The ledger has no key, so work that ran twice is there twice.
    db.run(&format!("{DONE} CREATE TABLE ledger (key text)"))
        .await;
    let network = Relay::to(&db).await;
    let riprap = Riprap::start(&network, r#"outage_timeout = "100ms""#).await;
    let mut driver = Driver::start(kind, db.via(&riprap)).await;
    driver.tell("run SELECT 1").await;

    network.lose_answer_to("COMMIT");
    driver.tell("record committed").await;
    assert_eq!(signals_sent(&riprap, "outcome_unknown").await, 1.0);

    // JDBC prepares its COMMIT, so the word is sent only to a new server connection.
    db.terminate_backends().await;
    network.lose_request("COMMIT");
    driver.tell("record dropped").await;
    assert_eq!(signals_sent(&riprap, "outcome_unknown").await, 2.0);

    // The crash comes after the claim and before the work, and outlasts riprap's patience.
    let mut obstacle = db.admin().await;
    obstacle.run("BEGIN; LOCK ledger").await;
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
    let ledger = db
        .value("SELECT string_agg(key, ' ' ORDER BY key) FROM ledger")
        .await;
    assert_eq!(ledger, "committed dropped interrupted later");

    db.run("DROP TABLE ledger").await;
    assert_eq!(driver.ask("record hopeless").await, "42P01");
}
