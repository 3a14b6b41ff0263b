//! A client whose state lived on the lost connection is told so once, and closed.

use crate::harness::Wire;
use crate::harness::frontend::*;

use super::Fixture;

async fn assert_session_lost(client: &mut Wire) {
    let ending = client.until_closed().await;
    ending.assert_fatal("08006").assert_signal("08006", "connection", "session_lost");
    assert!(ending.tags().ends_with('E') && !ending.tags().contains('Z'), "{ending:?}");
}

#[tokio::test]
async fn an_idle_pinned_client_is_closed_at_once() {
    for pin in ["LISTEN news", "SELECT pg_advisory_lock(1)", "CREATE TEMP TABLE scratch ()"] {
        let mut fixture = Fixture::new("").await;
        fixture.client.run(pin).await;
        fixture.client.assert_usable().await;
        fixture.relay.cut();
        assert_session_lost(&mut fixture.client).await;
    }
}

#[tokio::test]
async fn an_idle_session_mode_client_is_closed_at_once() {
    let mut fixture = Fixture::new("mode = 'session'").await;
    fixture.db.terminate_backends().await;
    assert_session_lost(&mut fixture.client).await;
}

#[tokio::test]
async fn a_pipelining_client_gets_one_fatal_and_no_second_error() {
    let mut fixture = Fixture::new("mode = 'session'").await;
    let group = [statement("SELECT pg_sleep(600)"), sync()].concat();
    fixture.client.send([&group, &group, &group]).await;
    fixture.db.wait_for_sleeper().await;
    fixture.db.terminate_backends().await;
    assert_session_lost(&mut fixture.client).await;
}

#[tokio::test]
async fn a_client_whose_pin_has_gone_survives() {
    let mut fixture = Fixture::new("").await;
    fixture.client.run("SELECT pg_advisory_lock(1)").await;
    fixture.client.run("SELECT pg_advisory_unlock(1)").await;
    fixture.client.assert_usable().await;
    fixture.db.terminate_backends().await;
    fixture.client.assert_usable().await;
}

#[tokio::test]
async fn a_request_that_may_have_committed_is_unknown_though_the_session_ends() {
    for (settings, pin) in [("mode = 'session'", "SELECT 1"), ("", "CREATE TEMP TABLE scratch ()")] {
        for (before, lost) in
            [("BEGIN; INSERT INTO t VALUES (1)", "COMMIT"), ("", "INSERT INTO t VALUES (1)"), ("", "SELECT writes()")]
        {
            let Fixture { mut client, riprap: _riprap, relay, db } = Fixture::reporting(settings).await;
            db.run("CREATE FUNCTION writes() RETURNS void LANGUAGE sql AS 'INSERT INTO t VALUES (1)'").await;
            client.run(pin).await;
            client.run(before).await;
            relay.lose_answer_to(lost);
            client.start(lost).await;
            client.until_closed().await.assert_fatal("08R07").assert_signal("08R07", "unknown", "outcome_unknown");
            assert_eq!(db.value("SELECT count(*) FROM t").await, "1", "{lost}");
        }
    }
}

#[tokio::test]
async fn a_write_inside_a_transaction_is_known_to_be_lost_with_the_session() {
    let mut fixture = Fixture::new("mode = 'session'").await;
    fixture.client.run("BEGIN").await;
    fixture.relay.lose_answer_to("INSERT");
    fixture.client.start("INSERT INTO t VALUES (1)").await;
    assert_session_lost(&mut fixture.client).await;
}
