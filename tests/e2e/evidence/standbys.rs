//! Commits that wait for a synchronous standby which is not there.

use super::{Fixture, INSERT, OURS, server};
use crate::harness::{Database, Postgres, eventually};

const WAITS: &str = "wait_event = 'SyncRep'";
const BARRIER: &str = "wait_event = 'SyncRep' AND query LIKE '%pg_logical_emit_message%'";

/// Returns once commits wait for these standbys, which the checkpointer decides.
async fn require_standbys(server: &Postgres, names: &str) {
    server.configure(&format!("synchronous_standby_names = '{names}'"));
    server.reload().await;
    server.admin().await.run("CHECKPOINT").await;
}

async fn signal(db: &Database, function: &str, condition: &str) {
    let sql = format!("SELECT {function}(pid) FROM pg_stat_activity WHERE usename = '{}' AND {condition}", db.user);
    db.admin().await.run(sql).await;
}

#[tokio::test]
async fn a_backend_that_waits_for_its_standby_is_not_ended() {
    let (server, db) = server().await;
    let mut fixture = Fixture::new(&db, "").await;
    require_standbys(&server, "absent").await;
    fixture.riprap.reload("outage_timeout = '2s'").await;
    fixture.write().await;
    fixture.client.start("COMMIT").await;
    db.wait_for_backends(1, WAITS).await;
    fixture.relay.cut();
    fixture.assert_unknown("not_replicated").await;
    db.wait_for_backends(1, WAITS).await;
    assert_eq!(db.value(OURS).await, "0");
}

#[tokio::test]
async fn visible_commits_are_acknowledged_only_after_one_barrier_that_nobody_has_cancelled() {
    let (server, db) = server().await;
    let fixture = Fixture::new(&db, "").await;
    require_standbys(&server, "absent").await;
    let mut clients = Vec::new();
    for _ in 0..3 {
        let mut client = db.via(&fixture.riprap).wire().await;
        client.run("BEGIN").await;
        client.run(INSERT).await;
        client.start("COMMIT").await;
        clients.push(client);
    }
    db.wait_for_backends(3, WAITS).await;
    fixture.relay.hold_new_connections();
    fixture.relay.cut();
    signal(&db, "pg_terminate_backend", WAITS).await;
    db.admin().await.wait_for(OURS, "3").await;
    fixture.relay.heal();

    let mut admin = db.admin().await;
    let barriers = format!("SELECT backend_xid FROM pg_stat_activity WHERE {BARRIER}");
    let mut next_barrier = async |last: Vec<String>| {
        let ids =
            async || Some(admin.run(&barriers).await.rows().concat()).filter(|ids| !ids.is_empty() && *ids != last);
        eventually("a barrier", ids).await
    };
    let first = next_barrier(Vec::new()).await;
    signal(&db, "pg_cancel_backend", BARRIER).await;
    let second = next_barrier(first.clone()).await;
    assert_eq!((first.len(), second.len()), (1, 1));
    for client in &mut clients {
        client.assert_nothing_received().await;
    }

    require_standbys(&server, "").await;
    for client in &mut clients {
        assert_eq!(client.reply().await.ok().commands(), ["COMMIT"]);
    }
    fixture.assert_counted(&[("outcome", "committed")], 3).await;
}

#[tokio::test]
async fn a_client_that_does_not_wait_for_standbys_needs_no_barrier() {
    let (server, db) = server().await;
    let mut fixture = Fixture::new(&db, "").await;
    require_standbys(&server, "absent").await;
    fixture.client.run("SET synchronous_commit = local").await;
    fixture.write().await;
    fixture.lose_answer().await;
    fixture.assert_carried("committed").await;
}
