//! A standby takes the place of the server that had the transaction.

use super::{Fixture, INSERT, server};
use crate::harness::Postgres;

async fn catch_up(standby: &Postgres, primary: &Postgres) {
    let flushed = primary.admin().await.value("SELECT pg_current_wal_flush_lsn()").await;
    standby.admin().await.wait_for(&format!("SELECT pg_last_wal_replay_lsn() >= '{flushed}'"), "t").await;
}

#[tokio::test]
async fn a_commit_is_found_on_a_standby_that_kept_up() {
    let (mut primary, db) = server().await;
    let (standby, mut fixture) = (primary.standby().await, Fixture::new(&db, "").await);
    let mut other = db.via(&fixture.riprap).wire().await;
    fixture.write().await;
    other.hold_connection().await;
    fixture.lose_answer().await;
    // This shows riprap that the primary outlived the commit, however slow the machine is.
    other.run(INSERT).await;
    catch_up(&standby, &primary).await;
    primary.crash().await;
    standby.promote().await;
    fixture.relay.retarget(standby.address());
    fixture.assert_carried("committed").await;
}

#[tokio::test]
async fn a_connection_that_was_logging_in_during_the_promotion_has_its_commits_looked_up() {
    let (mut primary, db) = server().await;
    let (standby, mut fixture) = (primary.standby().await, Fixture::new(&db, "").await);
    primary.crash().await;
    // By then the server has greeted riprap as a standby.
    fixture.relay.go_silent_at("pg_is_in_recovery");
    fixture.relay.retarget(standby.address());
    fixture.client.start("SELECT 1").await;
    fixture.relay.wait_for_fault().await;
    standby.promote().await;
    fixture.relay.heal();
    fixture.client.reply().await.ok();

    fixture.client.run("BEGIN").await;
    fixture.client.run(INSERT).await;
    fixture.relay.lose_answer_to("COMMIT");
    fixture.client.start("COMMIT").await;
    fixture.assert_carried("committed").await;
}

#[tokio::test]
async fn a_commit_that_the_promoted_standby_never_got_is_replayed_there() {
    let (mut primary, db) = server().await;
    let (mut standby, mut fixture) = (primary.standby().await, Fixture::new(&db, "").await);
    standby.stop().await;
    let written = fixture.write().await;
    fixture.lose_answer().await;
    primary.crash().await;
    standby.start().await;

    // A standby calls the id "in the future", and riprap does not ask it.
    let status = format!("SELECT pg_xact_status('{}')", written.id);
    standby.admin().await.query(status).await.assert_error("22023");
    standby.promote().await;
    written.give_id_to_a_stranger(&standby, &db).await;
    fixture.relay.retarget(standby.address());
    fixture.assert_carried("replayed").await;
}

#[tokio::test]
async fn a_standby_that_followed_the_primary_through_a_crash_proves_nothing_by_its_old_commits() {
    let (mut primary, db) = server().await;
    let (standby, mut fixture) = (primary.standby().await, Fixture::new(&db, "").await);
    db.run("INSERT INTO t VALUES ('earlier')").await;
    let written = fixture.write().await;
    fixture.lose_commit().await;
    primary.crash().await;
    primary.start().await;
    db.admin().await.run("SELECT pg_logical_emit_message(false, 'filler', repeat('x', 100000)); CHECKPOINT").await;
    catch_up(&standby, &primary).await;
    primary.crash().await;
    standby.promote().await;
    assert!(written.is_before_end_of_recovery(&standby).await);
    written.give_id_to_a_stranger(&standby, &db).await;
    fixture.relay.retarget(standby.address());
    fixture.assert_unknown("no_evidence").await;
}

#[tokio::test]
async fn a_copy_that_ran_alongside_is_not_believed() {
    let (original, db) = server().await;
    let mut copy = original.standby().await;
    copy.stop().await;
    copy.stop_following();
    copy.start().await;
    let mut fixture = Fixture::new(&db, "").await;
    fixture.write().await;
    fixture.lose_answer().await;
    fixture.relay.retarget(copy.address());
    fixture.assert_unknown("no_evidence").await;
}
