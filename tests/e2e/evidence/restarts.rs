//! Crashes and restarts of one server.

use super::{Fixture, OURS, server};

const STARTED: &str = "SELECT pg_postmaster_start_time()";
const RECOVERED_TO: &str = "SELECT coalesce(pg_last_wal_replay_lsn()::text, 'nothing')";
const STATS_RESET: &str = "SELECT stats_reset FROM pg_stat_bgwriter";

#[tokio::test]
async fn a_commit_is_found_after_a_crash() {
    let (mut server, db) = server().await;
    let (mut fixture, reset) = (Fixture::new(&db, "").await, db.value(STATS_RESET).await);
    let written = fixture.write().await;
    fixture.lose_answer().await;
    server.crash().await;
    server.start().await;
    assert!(written.is_before_end_of_recovery(&server).await);
    assert_ne!(db.value(STATS_RESET).await, reset);
    if db.version < 15 {
        // Such a server does not count what its recovery read, so a second crash cannot be ruled out.
        fixture.assert_unknown("no_evidence").await;
    } else {
        fixture.assert_carried("committed").await;
    }
}

#[tokio::test]
async fn a_commit_is_found_after_a_clean_restart() {
    let (mut server, db) = server().await;
    let (mut fixture, reset) = (Fixture::new(&db, "").await, db.value(STATS_RESET).await);
    fixture.write().await;
    fixture.lose_answer().await;
    server.restart().await;
    assert_eq!((db.value(RECOVERED_TO).await, db.value(STATS_RESET).await), ("nothing".into(), reset));
    fixture.assert_carried("committed").await;
}

#[tokio::test]
async fn a_strangers_commit_with_the_same_id_is_not_taken_for_ours() {
    let (mut server, db) = server().await;
    let mut fixture = Fixture::new(&db, "").await;
    let written = fixture.write().await;
    fixture.lose_commit().await;
    server.crash().await;
    server.start().await;
    written.give_id_to_a_stranger(&server, &db).await;
    fixture.assert_carried("replayed").await;
}

#[tokio::test]
async fn a_stranger_whose_open_transaction_has_the_same_id_is_left_alone() {
    let (mut server, db) = server().await;
    let mut fixture = Fixture::new(&db, "").await;
    let written = fixture.write().await;
    fixture.lose_commit().await;
    server.crash().await;
    server.start().await;
    let mut stranger = db.direct().wire().await;
    assert_eq!(stranger.value("BEGIN; SELECT pg_current_xact_id()").await, written.id);
    fixture.assert_carried("replayed").await;
    stranger.run("COMMIT").await;
}

#[tokio::test]
async fn the_crash_of_a_backend_keeps_the_start_time_and_still_begins_another_run() {
    let (server, db) = server().await;
    let (mut fixture, started) = (Fixture::new(&db, "").await, db.value(STARTED).await);
    let written = fixture.write().await;
    fixture.lose_commit().await;
    server.crash_a_backend().await;
    assert_eq!(db.value(STARTED).await, started);
    written.give_id_to_a_stranger(&server, &db).await;
    fixture.assert_carried("replayed").await;
}

#[tokio::test]
async fn two_crashes_that_hide_a_reused_id_leave_the_outcome_unknown() {
    let (mut server, db) = server().await;
    let mut fixture = Fixture::new(&db, "").await;
    let written = fixture.write().await;
    fixture.lose_commit().await;
    server.crash().await;
    server.start().await;
    written.give_id_to_a_stranger(&server, &db).await;
    db.run("INSERT INTO t SELECT 'stranger' FROM generate_series(1, 5000)").await;
    server.crash().await;
    server.start().await;
    assert!(written.is_before_end_of_recovery(&server).await);
    fixture.assert_unknown("no_evidence").await;
}

#[tokio::test]
async fn a_look_up_outlives_a_crash_of_the_server_that_it_is_asking() {
    let (mut server, db) = server().await;
    let mut fixture = Fixture::new(&db, "").await;
    fixture.write().await;
    fixture.lose_answer().await;
    fixture.relay.go_silent_at("pg_xact_status(id)");
    fixture.relay.heal();
    fixture.relay.wait_for_fault().await;
    server.crash().await;
    server.start().await;
    fixture.assert_carried("committed").await;
}

#[tokio::test]
async fn nothing_is_replayed_once_an_acknowledged_commit_has_vanished() {
    let (mut server, db) = server().await;
    let mut fixture = Fixture::new(&db, "").await;
    let mut other = db.via(&fixture.riprap).param("synchronous_commit", "off").wire().await;
    fixture.write().await;
    other.run("BEGIN").await;
    other.run("INSERT INTO t VALUES ('other')").await;
    // This puts the other's insert on disk, so the recovery ends past it, and before its commit.
    db.run("INSERT INTO t VALUES ('stranger')").await;
    server.stop_wal_writer().await;
    other.run("COMMIT").await;
    fixture.lose_commit().await;
    server.crash().await;
    server.start().await;
    assert_eq!(db.value("SELECT string_agg(who, ' ') FROM t").await, "stranger");

    fixture.relay.heal();
    fixture.client.reply().await.assert_error("40001");
    fixture.assert_counted(&[("outcome", "lost"), ("reason", "commits_gone")], 1).await;
    assert_eq!(db.value(OURS).await, "0");
}

#[tokio::test]
async fn a_synchronous_commit_with_no_mark_does_not_prevent_a_replay() {
    let (mut server, db) = server().await;
    let mut fixture = Fixture::new(&db, "").await;
    let mut other = db.via(&fixture.riprap).wire().await;
    fixture.write().await;
    other.run("DO $$BEGIN INSERT INTO t VALUES ('other'); COMMIT; END$$").await;
    fixture.lose_commit().await;
    server.crash().await;
    server.start().await;
    fixture.assert_carried("replayed").await;
}
