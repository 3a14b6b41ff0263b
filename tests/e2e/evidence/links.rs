//! The server stays up, and a middlebox loses or delays a message.

use super::{Fixture, INSERT, OURS, with_table};
use crate::harness::Database;

#[tokio::test]
async fn a_commit_whose_answer_a_middlebox_dropped_is_found() {
    let mut fixture = Fixture::new(&with_table(Database::shared().await).await, "").await;
    fixture.write().await;
    fixture.lose_answer().await;
    fixture.assert_carried("committed").await;
}

#[tokio::test]
async fn a_commit_that_a_middlebox_delayed_cannot_follow_its_replay_even_if_its_backend_fills_the_pool() {
    let db = with_table(Database::shared().await).await;
    let mut fixture = Fixture::new(&db, "max_connections = 1").await;
    let written = fixture.write().await;
    fixture.relay.hold_new_connections();
    fixture.relay.delay_request("COMMIT");
    fixture.client.start("COMMIT").await;
    fixture.relay.wait_for_fault().await;
    let status = format!("SELECT pg_xact_status('{}')", written.id);
    assert_eq!(db.value(&status).await, "in progress");

    fixture.assert_carried("replayed").await;
    assert_eq!(db.value(&status).await, "aborted");
}

#[tokio::test]
async fn a_delayed_commit_that_arrives_before_the_look_up_is_found() {
    let db = with_table(Database::shared().await).await;
    let mut fixture = Fixture::new(&db, "").await;
    fixture.write().await;
    fixture.relay.hold_new_connections();
    fixture.relay.delay_request("COMMIT");
    fixture.client.start("COMMIT").await;
    fixture.relay.wait_for_fault().await;
    fixture.relay.deliver_delayed();
    db.admin().await.wait_for(OURS, "1").await;
    fixture.assert_carried("committed").await;
}

#[tokio::test]
async fn a_backend_that_is_committing_is_waited_for() {
    let db = with_table(Database::shared().await).await;
    db.run(
        "CREATE TABLE gate ();
        CREATE FUNCTION pass() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM FROM gate; RETURN NULL; END';
        CREATE CONSTRAINT TRIGGER pass AFTER INSERT ON t INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION pass()",
    )
    .await;
    let mut fixture = Fixture::new(&db, "").await;
    fixture.write().await;
    let gate = db.lock("gate").await;
    fixture.client.start("COMMIT").await;
    db.wait_for_blocked().await;
    fixture.relay.cut();
    db.wait_for_backends(1, "state = 'idle' AND query LIKE '%pg_xact_status(id)%'").await;
    drop(gate);
    fixture.assert_carried("committed").await;
}

#[tokio::test]
async fn many_look_ups_share_one_connection() {
    const CLIENTS: u8 = 30;
    let db = with_table(Database::shared().await).await;
    let fixture = Fixture::new(&db, &format!("max_connections = {CLIENTS}")).await;
    let mut clients = Vec::new();
    for _ in 0..CLIENTS {
        let mut client = db.via(&fixture.riprap).wire().await;
        client.run("BEGIN").await;
        client.run(INSERT).await;
        clients.push(client);
    }
    let before = fixture.relay.arrivals().len();
    fixture.relay.hold_new_connections();
    for (client, committed) in clients.iter_mut().zip(1..) {
        fixture.relay.lose_answer_to("COMMIT");
        client.start("COMMIT").await;
        db.admin().await.wait_for(OURS, &u8::to_string(&committed)).await;
    }
    fixture.relay.heal();
    for client in &mut clients {
        assert_eq!(client.reply().await.ok().commands(), ["COMMIT"]);
    }
    fixture.assert_counted(&[("outcome", "committed")], CLIENTS).await;
    let dials = fixture.relay.arrivals().len() - before;
    assert!(dials < usize::from(CLIENTS / 2), "{dials}");
}
