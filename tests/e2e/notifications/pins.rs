//! Listeners that cannot share the connection keep one of their own, and hear each notification once.

use super::{Fixture, assert_session_lost, contents, hear};

#[tokio::test]
async fn on_a_pool_of_one_a_listener_keeps_the_connection_until_it_stops() {
    let mut fixture = Fixture::new("max_connections = 1").await;
    let mut client = fixture.listener("a").await;
    assert_eq!(fixture.channels_heard(&mut client).await, "a");
    let mut other = fixture.client().await;
    other.start("SELECT count(*) FROM pg_listening_channels()").await;
    fixture.riprap.wait_for_waiters(1).await;
    client.run("UNLISTEN *").await;
    assert_eq!(other.reply().await.value(), "0");
    assert_eq!(fixture.db.backends().await, 1);
}

#[tokio::test]
async fn a_client_that_has_the_only_pin_can_listen() {
    let mut fixture = Fixture::new("max_connections = 2\nconnect_timeout = '5s'").await;
    let mut client = fixture.client().await;
    client.run("SELECT pg_advisory_lock(1)").await;
    client.run("LISTEN a").await;
    assert_eq!(fixture.channels_heard(&mut client).await, "a");
    client.run("SELECT pg_advisory_unlock(1)").await;
    assert_eq!(fixture.channels_heard(&mut client).await, "a");
}

#[tokio::test]
async fn a_listener_that_is_pinned_for_another_reason_hears_each_notification_once() {
    let mut fixture = Fixture::new("").await;
    let mut client = fixture.listener("a").await;
    for (sql, expected) in
        [("CREATE TEMP TABLE t ()", "a"), ("LISTEN b", "ab"), ("DROP TABLE t", "ab"), ("UNLISTEN a", "b")]
    {
        client.run(sql).await;
        assert_eq!(fixture.channels_heard(&mut client).await, expected, "after {sql}");
    }
}

#[tokio::test]
async fn each_listener_hears_in_its_own_encoding() {
    let mut fixture = Fixture::new("").await;
    let mut plain = fixture.listener("é").await;
    let mut latin = fixture.db.via(&fixture.riprap).param("client_encoding", "LATIN1").wire().await;
    latin.run(b"LISTEN \xe9").await;
    fixture.wait_for_pins(1).await;
    fixture.notifier.run("NOTIFY é, 'ü'").await;
    assert_eq!(latin.until('A').await.one('A').body[4..], *b"\xe9\0\xfc\0");
    assert_eq!(hear(&mut plain).await, "é:ü");
    latin.run(b"NOTIFY \xe9, '\xe4'").await;
    assert_eq!(hear(&mut plain).await, "é:ä");
}

#[tokio::test]
async fn a_roles_default_encoding_does_not_apply_to_the_shared_connection() {
    let mut fixture = Fixture::new("").await;
    fixture.db.alter_role("SET client_encoding = 'LATIN1'").await;
    let mut client = fixture.db.via(&fixture.riprap).param("client_encoding", "UTF8").wire().await;
    client.run("LISTEN 日本").await;
    fixture.notifier.run("NOTIFY 日本, '語'").await;
    assert_eq!(hear(&mut client).await, "日本:語");
    fixture.wait_for_pins(0).await;
}

#[tokio::test]
async fn a_listener_that_changes_its_encoding_never_gets_text_in_the_wrong_one() {
    let mut fixture = Fixture::new("").await;
    let mut client = fixture.listener("a").await;
    client.run("SET client_encoding = 'LATIN1'").await;
    fixture.notifier.run("NOTIFY a, 'plain'").await;
    assert_eq!(hear(&mut client).await, "a:plain");
    fixture.notifier.run("NOTIFY a, 'ü'").await;
    assert_eq!(assert_session_lost(&mut client).await.tags(), "E");
}

#[tokio::test]
async fn pg_listening_channels_lists_the_clients_own() {
    const LIST: &str = "SELECT coalesce(string_agg(name, '' ORDER BY name), '') FROM pg_listening_channels() name";
    let mut fixture = Fixture::new("max_connections = 3").await;
    let (mut client, _other) = (fixture.listener("a").await, fixture.listener("c").await);
    client.run("LISTEN b").await;
    assert_eq!(client.value(LIST).await, "ab");
    assert_eq!(fixture.client().await.value(LIST).await, "");
    assert_eq!(client.value(format!("BEGIN; UNLISTEN a; COMMIT; {LIST}")).await, "b");
    assert_eq!(client.extended(LIST).await.value(), "b");
    assert_eq!(fixture.channels_heard(&mut client).await, "b");
}

#[tokio::test]
async fn a_function_finds_the_clients_channels_anywhere_in_a_transaction() {
    let mut fixture = Fixture::new("max_connections = 3").await;
    let functions = "CREATE FUNCTION channels() RETURNS SETOF text LANGUAGE sql AS 'SELECT pg_listening_channels()';
        CREATE FUNCTION unsubscribe() RETURNS void LANGUAGE sql AS 'UNLISTEN a'";
    fixture.db.run(functions).await;
    let mut client = fixture.listener("a").await;
    for is_pinned in [false, true] {
        client.run("LISTEN a; LISTEN b").await;
        client.run(format!("SELECT pg_advisory_lock(1) WHERE {is_pinned}")).await;
        client.hold_connection().await;
        assert_eq!(client.value("SELECT count(*) FROM channels() name WHERE name IN ('a', 'b')").await, "2");
        client.run("SELECT unsubscribe()").await;
        client.run("COMMIT").await;
        assert_eq!(fixture.channels_heard(&mut client).await, "b");
    }
}

#[tokio::test]
async fn a_late_unlisten_in_a_do_block_is_refused_rather_than_ignored() {
    let fixture = Fixture::new("max_connections = 3").await;
    let mut client = fixture.listener("a").await;
    client.hold_connection().await;
    client.query("DO 'BEGIN UNLISTEN a; END'").await.assert_error("0A000");
}

#[tokio::test]
async fn listen_and_unlisten_work_inside_a_function() {
    let fixture = Fixture::new("max_connections = 3").await;
    let functions = "CREATE FUNCTION subscribe() RETURNS void LANGUAGE plpgsql AS 'BEGIN LISTEN b; END';
        CREATE FUNCTION unsubscribe() RETURNS void LANGUAGE sql AS 'UNLISTEN a';
        CREATE FUNCTION run(sql text) RETURNS void LANGUAGE plpgsql AS 'BEGIN EXECUTE sql; END'";
    fixture.db.run(functions).await;
    let mut client = fixture.listener("a").await;
    for (sql, expected) in [
        ("SELECT run('SELECT 1')", "a"),
        ("SELECT subscribe()", "ab"),
        ("SELECT run('LISTEN c')", "abc"),
        ("SELECT unsubscribe()", "bc"),
        ("DO 'BEGIN UNLISTEN b; END'", "c"),
        ("SELECT run('UNLISTEN *')", ""),
    ] {
        client.run(sql).await;
        // The shared connection and the client's own may overtake each other.
        let mut heard = contents(&client.run("NOTIFY a; NOTIFY b; NOTIFY c").await);
        heard.sort();
        assert_eq!(heard.concat().replace(':', ""), expected, "after {sql}");
        assert_eq!(fixture.client().await.value("SELECT count(*) FROM pg_listening_channels()").await, "0");
    }
    fixture.wait_for_pins(0).await;
}
