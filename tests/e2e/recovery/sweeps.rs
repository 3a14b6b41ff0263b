//! Failing jobs, `limit`, the bounds, and what a sweep reports.

use super::{FIX, Sweep, wait_for_stuck, wait_for_sweeps, with_jobs};
use crate::harness::Database;

#[tokio::test]
async fn jobs_that_keep_failing_starve_nobody_and_are_tried_again() {
    let db = with_jobs(Database::shared().await, 12).await;
    db.run("ALTER TABLE jobs ADD CONSTRAINT unfixable CHECK (stuck OR id NOT IN (1, 2, 3, 4, 9))").await;
    let riprap = Sweep::of(&db).with("limit", 3).with("every", "20ms").serve().await;
    wait_for_stuck(&db, "{1,2,3,4,9}").await;
    let event = riprap.events("error").remove(0);
    assert!(event["detail"].as_str().unwrap().contains("job 1: fix: new row for relation"), "{event}");

    db.run("ALTER TABLE jobs DROP CONSTRAINT unfixable").await;
    wait_for_stuck(&db, "{}").await;
    riprap.wait_for_metric("riprap_recovery_jobs_total", &[("sweep", "jobs"), ("result", "recovered")], 12.0).await;
}

#[tokio::test]
async fn jobs_that_are_never_claimed_starve_nobody() {
    let db = with_jobs(Database::shared().await, 6).await;
    let sweep = Sweep::of(&db).with("claim", "SELECT FROM jobs WHERE id = $1 AND stuck AND id > 4 FOR UPDATE");
    let _riprap = sweep.with("limit", 2).with("every", "20ms").serve().await;
    wait_for_stuck(&db, "{1,2,3,4}").await;
}

#[tokio::test]
async fn a_job_that_ends_the_connection_does_not_stop_the_others() {
    let db = with_jobs(Database::shared().await, 5).await;
    let fix = format!(
        "WITH fixed AS ({FIX} RETURNING id)
         SELECT pg_terminate_backend(pg_backend_pid()), pg_sleep(5) FROM fixed WHERE id = 2"
    );
    let _riprap = Sweep::of(&db).with("fix", fix).serve().await;
    wait_for_stuck(&db, "{2}").await;
}

#[tokio::test]
async fn limit_bounds_the_work_however_much_there_is_to_find() {
    let db = with_jobs(Database::shared().await, 5).await;
    let sweep = Sweep::of(&db).with("find", "SELECT generate_series(1, 2000000000)").with("limit", 3);
    let riprap = sweep.serve().await;
    wait_for_sweeps(&riprap, "ok", 1).await;
    wait_for_stuck(&db, "{4,5}").await;
}

#[tokio::test]
async fn the_postgres_bounds_hold_and_the_url_beats_them() {
    let db = with_jobs(Database::shared().await, 1).await;
    db.run("CREATE TABLE seen (bounds text)").await;
    let fix = "INSERT INTO seen SELECT concat_ws(' ', current_setting('lock_timeout'),
               current_setting('statement_timeout'), current_setting('idle_in_transaction_session_timeout'))";
    let sweep = Sweep::of(&db).with("fix", fix);
    let seen = async || db.value("DELETE FROM seen RETURNING bounds").await;

    wait_for_sweeps(&sweep.serve().await, "ok", 1).await;
    assert_eq!(seen().await, "10s 30s 1min");

    let sweep = sweep.with("url", format!("{}?options=-c%20lock_timeout%3D7s", db.direct().url()));
    let route = format!("routes = [{{ database = '{}', query_timeout = '20s' }}]", db.name);
    wait_for_sweeps(&sweep.serve_under(db.address, &route).await, "ok", 1).await;
    assert_eq!(seen().await, "7s 20s 1min");
}

#[tokio::test]
async fn a_locked_job_costs_one_lock_timeout_and_the_sweep_goes_on() {
    let db = with_jobs(Database::shared().await, 3).await;
    let mut holder = db.admin().await;
    holder.run("BEGIN; SELECT FROM jobs WHERE id = 1 FOR UPDATE").await;
    let riprap = Sweep::of(&db).serve_under(db.address, "lock_timeout = '100ms'").await;
    riprap.wait_for_log(&["job 1: claim:", "55P03"]).await;
    wait_for_stuck(&db, "{1}").await;
    assert_eq!(riprap.metrics().await.sum("riprap_recovery_jobs_total", &[("result", "failed")]), 1.0);
}

#[tokio::test]
async fn a_sweep_whose_table_is_missing_says_so_once_and_works_when_it_is_there() {
    let db = Database::shared().await;
    let riprap = Sweep::of(&db).with("every", "20ms").serve().await;
    let failures = async || riprap.metrics().await.sum("riprap_recovery_sweeps_total", &[("result", "failed")]);
    crate::harness::wait_until("three failures", async || failures().await >= 3.0).await;
    let db = with_jobs(db, 1).await;
    let event = riprap.wait_for_event("job_recovered").await;
    assert_eq!([&event["subject"], &event["detail"]], ["jobs", "recovered job 1"]);
    assert_eq!(riprap.events("error").len(), 1);
    wait_for_stuck(&db, "{}").await;
}

#[tokio::test]
async fn a_sweep_leaves_its_database_while_that_is_paused() {
    let db = with_jobs(Database::shared().await, 1).await;
    let riprap = Sweep::of(&db).serve().await;
    wait_for_stuck(&db, "{}").await;
    db.wait_for_backends(1, "application_name = 'riprap'").await;
    riprap.command(&format!("/pause?for=10m&database={}", db.name)).await;
    db.wait_for_backends(0, "application_name = 'riprap'").await;

    db.run("UPDATE jobs SET stuck = true").await;
    riprap.command("/resume").await;
    wait_for_stuck(&db, "{}").await;
}
