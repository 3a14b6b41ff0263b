//! The recipes in docs/recovery.md, run from its own text.

use super::Sweep;
use crate::harness::Database;

/// Creates the tables under `heading`, and gives the sweep that follows them.
pub async fn recipe(db: &Database, heading: &str) -> Sweep {
    let (_, text) = include_str!("../../../docs/recovery.md").split_once(&format!("## {heading}\n")).unwrap();
    let block = |language| text.split_once(&format!("```{language}\n")).unwrap().1.split_once("```").unwrap().0;
    db.run(block("sql")).await;
    let file: toml::Table = block("toml").parse().unwrap();
    Sweep(file["recovery"][0].as_table().unwrap().clone()).with("name", "jobs").with("url", db.direct().url())
}

/// SQL that adds an operation of an hour at most, and its dead job, for each of `ids`.
pub fn dead_jobs(ids: &str, state: &str, age: &str) -> String {
    format!(
        "INSERT INTO operations SELECT md5(n::text)::uuid, '{state}', now() - interval '{age}', '1 hour'
         FROM generate_series({ids}) n;
         INSERT INTO delayed_jobs SELECT n, md5(n::text)::uuid, now(), 25, now(), 'worker', now()
         FROM generate_series({ids}) n;"
    )
}

#[tokio::test]
async fn a_recovered_job_keeps_its_start_and_so_still_expires() {
    let db = Database::shared().await;
    let sweep = recipe(&db, "A delayed-jobs table").await;
    db.run(&dead_jobs("1, 1", "in progress", "59 minutes")).await;
    let operation = async || db.value("SELECT operations::text FROM operations").await;
    let before = operation().await;

    assert_eq!(sweep.recover().await.0, 0);
    let is_runnable = "SELECT num_nulls(failed_at, locked_at, locked_by) = 3 AND attempts = 0 FROM delayed_jobs";
    assert_eq!(db.value(is_runnable).await, "t");
    assert_eq!(operation().await, before);

    db.run(
        "UPDATE delayed_jobs SET failed_at = now(); UPDATE operations SET started_at = started_at - '1 min'::interval",
    )
    .await;
    assert_eq!(sweep.recover().await, (0, "jobs: found 0, recovered 0, skipped 0, failed 0\n".into()));
}

#[tokio::test]
async fn an_operation_that_is_being_finished_is_left_alone() {
    let db = Database::shared().await;
    let sweep = recipe(&db, "A delayed-jobs table").await;
    db.run(&dead_jobs("1, 1", "in progress", "1 minute")).await;
    let mut worker = db.admin().await;
    worker.run("BEGIN; UPDATE operations SET state = 'succeeded'").await;
    assert!(sweep.recover().await.1.starts_with("skipped job 1: "));
}

#[tokio::test]
async fn an_outbox_releases_only_rows_that_were_abandoned() {
    let db = Database::shared().await;
    let sweep = recipe(&db, "An outbox").await;
    db.run(
        "INSERT INTO outbox VALUES (1, '1', '2000-01-01', NULL, 0), (2, '2', now(), NULL, 0),
         (3, '3', '2000-01-01', now(), 0), (4, '4', '2000-01-01', NULL, 10)",
    )
    .await;
    let mut publisher = db.admin().await;
    publisher.run("LISTEN outbox").await;

    assert_eq!(sweep.recover().await.0, 0);
    assert_eq!(db.value("SELECT (id, recoveries) FROM outbox WHERE claimed_at IS NULL").await, "(1,1)");
    assert!(publisher.next().await.unwrap().body.ends_with(b"outbox\x001\0"));
}
