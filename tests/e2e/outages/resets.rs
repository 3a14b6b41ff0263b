//! The statements with which drivers clean a session need no server, and survive the loss of one.

use crate::harness::frontend::*;

use super::Fixture;

const NPGSQL: &str = "SET SESSION AUTHORIZATION DEFAULT;RESET ALL;CLOSE ALL;UNLISTEN *;\
    SELECT pg_advisory_unlock_all();DISCARD SEQUENCES;DISCARD TEMP";
const TENANT: &str = "SELECT current_setting('app.tenant')";
/// Settings, and a statement that makes a client's resets go to its server.
const PINNED: [(&str, &str); 2] = [("mode = 'session'", ""), ("", "CREATE TEMP TABLE scratch ()")];

#[tokio::test]
async fn each_cleanup_has_the_servers_own_answer_while_no_server_is_there() {
    let Fixture { mut client, riprap, relay, db } = Fixture::new("connect_timeout = '10m'").await;
    let mut direct = db.direct().wire().await;
    for cleanup in [
        query(NPGSQL),
        query("DEALLOCATE ALL"),
        query("deallocate prepare s; discard plans"),
        query("RESET app.tenant; RESET TIME ZONE; RESET ROLE"),
        [statement("DEALLOCATE s"), sync()].concat(),
        [statement("DISCARD ALL"), sync()].concat(),
    ] {
        relay.heal();
        for wire in [&mut direct, &mut client] {
            wire.run("DEALLOCATE ALL; SET app.tenant = 'acme'; SET TimeZone = 'Asia/Tokyo'").await;
            wire.request([parse("s", "SELECT 1"), sync()]).await.ok();
        }
        relay.go_down();
        riprap.wait_for_metric("riprap_postgres_server_connections", &[], 0.0).await;
        assert_eq!(client.request([&cleanup]).await, direct.request([&cleanup]).await);
        relay.heal();
        assert_eq!(client.value(TENANT).await, direct.value(TENANT).await);
        let call = [bind("", "s", &[]), execute(""), sync()];
        assert_eq!(client.request(&call).await.code(), direct.request(&call).await.code());
    }
}

#[tokio::test]
async fn psycopgs_rollback_succeeds_during_an_outage() {
    let Fixture { mut client, riprap: _riprap, relay, .. } = Fixture::reporting("connect_timeout = '10m'").await;
    client.request([parse("_pg3_0", "SELECT 1"), sync()]).await.ok();
    client.hold_connection().await;
    relay.go_down();
    client.query("SELECT 1").await.assert_error("40001");
    assert_eq!(client.run("ROLLBACK").await.commands(), ["ROLLBACK"]);
    assert_eq!(client.run("DEALLOCATE ALL").await.commands(), ["DEALLOCATE ALL"]);
}

#[tokio::test]
async fn a_pinned_client_does_not_notice_a_loss_during_its_reset() {
    for (settings, pin) in PINNED {
        for marker in ["DISCARD TEMP", "pg_catalog.current_setting"] {
            let Fixture { mut client, riprap: _riprap, relay, .. } = Fixture::new(settings).await;
            client.run(format!("SET app.tenant = 'acme'; {pin}")).await;
            relay.lose_answer_to(marker);
            client.send([query(NPGSQL), query(TENANT)]).await;
            assert_eq!(client.reply().await.tags(), "CCCCTDCCCZ");
            assert_eq!(client.reply().await.value(), "");
            relay.wait_for_fault().await;
        }
    }
}

#[tokio::test]
async fn a_cancel_hits_the_query_behind_a_reset_that_is_in_flight() {
    for (settings, pin) in PINNED {
        for marker in ["DISCARD TEMP", "pg_catalog.current_setting"] {
            let Fixture { mut client, riprap: _riprap, relay, .. } = Fixture::new(settings).await;
            client.run(format!("SET app.tenant = 'acme'; {pin}")).await;
            relay.go_silent_at(marker);
            client.send([query(NPGSQL), statement("SELECT pg_sleep(600)"), sync()]).await;
            relay.wait_for_fault().await;
            client.cancel().await;
            relay.heal();
            client.reply().await.ok();
            client.reply().await.assert_error("57014");
            client.assert_usable().await;
        }
    }
}

#[tokio::test]
async fn a_cancel_hits_the_query_behind_a_reset_while_the_pool_is_full() {
    let Fixture { mut client, riprap, relay: _relay, db } = Fixture::new("max_connections = 1").await;
    client.run("SET app.tenant = 'acme'").await;
    let mut holder = db.via(&riprap).wire().await;
    holder.hold_connection().await;
    client.send([query(NPGSQL), statement("SELECT pg_sleep(600)"), sync()]).await;
    riprap.wait_for_waiters(1).await;
    client.cancel().await;
    client.reply().await.ok();
    client.reply().await.assert_error("57014");
}
