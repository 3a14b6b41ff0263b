//! A client whose state lived on the lost connection is told so once, and closed.

use crate::harness::Wire;
use crate::harness::frontend::*;

use super::Scene;

async fn assert_session_lost(client: &mut Wire) {
    let farewell = client.until_closed().await;
    farewell.assert_fatal("08006").assert_signal("08006", "connection", "session_lost");
    assert!(farewell.tags().ends_with('E') && !farewell.tags().contains('Z'), "{farewell:?}");
}

#[tokio::test]
async fn an_idle_pinned_client_is_closed_at_once() {
    for pin in ["LISTEN news", "SELECT pg_advisory_lock(1)", "CREATE TEMP TABLE scratch ()"] {
        let mut scene = Scene::new("").await;
        scene.client.run(pin).await;
        scene.client.assert_usable().await;
        scene.relay.cut();
        assert_session_lost(&mut scene.client).await;
    }
}

#[tokio::test]
async fn an_idle_session_mode_client_is_closed_at_once() {
    let mut scene = Scene::new("mode = 'session'").await;
    scene.db.terminate_backends().await;
    assert_session_lost(&mut scene.client).await;
}

#[tokio::test]
async fn a_pipelining_client_gets_one_fatal_and_no_second_error() {
    let mut scene = Scene::new("mode = 'session'").await;
    let group = [statement("SELECT pg_sleep(600)"), sync()].concat();
    scene.client.send([&group, &group, &group]).await;
    scene.db.wait_for_sleeper().await;
    scene.db.terminate_backends().await;
    assert_session_lost(&mut scene.client).await;
}

#[tokio::test]
async fn a_client_whose_pin_has_gone_survives() {
    let mut scene = Scene::new("").await;
    scene.client.run("SELECT pg_advisory_lock(1)").await;
    scene.client.run("SELECT pg_advisory_unlock(1)").await;
    scene.client.assert_usable().await;
    scene.db.terminate_backends().await;
    scene.client.assert_usable().await;
}
