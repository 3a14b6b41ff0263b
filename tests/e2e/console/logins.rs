//! The token opens the console whatever the servers do, and any other password reaches the server.

use super::{Fixture, TOKEN, login, show, with_token};
use crate::harness::{Database, Folder, Login, Postgres, Relay, Riprap, eventually};

async fn assert_is_console(login: Login) {
    assert!(login.wire().await.value("SHOW VERSION").await.contains("riprap"));
}

/// The settings of each way to check a password, for the owner of `db`.
async fn methods(db: &Database, folder: &Folder) -> [String; 3] {
    let file = folder.write("users.txt", format!("\"{}\" \"{}\"\n", db.user, db.password));
    db.admin().await.run(format!("CREATE ROLE auth_{} SUPERUSER LOGIN PASSWORD 'lookup'", db.user)).await;
    let scram = "[postgres.auth]\nmethod = 'scram'";
    let look_up = format!("{scram}\nauth_user = 'auth_{}'\nauth_password = 'lookup'", db.user);
    [String::new(), format!("{scram}\nusers_file = {file:?}"), look_up]
}

#[tokio::test]
async fn only_the_password_tells_the_console_from_a_database_of_its_name() {
    let (server, folder) = (Postgres::new().await, Folder::new());
    let db = server.database().await;
    db.admin().await.run("CREATE DATABASE riprap").await;
    for method in methods(&db, &folder).await {
        let riprap = Riprap::start(&db, &with_token(&method)).await;
        for database in ["riprap", "pgbouncer"] {
            assert_is_console(login(&riprap).database(database)).await;
            assert_is_console(login(&riprap).database(database).user(&db.user)).await;
        }
        assert_eq!(riprap.events("error").len(), 0, "{method}");
        let real = db.via(&riprap).database("riprap");
        assert_eq!(real.wire().await.value("SELECT current_database()").await, "riprap");
        real.clone().password(&TOKEN[1..]).refusal().await.assert_fatal("28P01");
        real.database("pgbouncer").refusal().await.assert_fatal("3D000");
        assert!(!riprap.log().contains(TOKEN));
    }
}

#[tokio::test]
async fn the_token_causes_no_connection_to_a_server_and_opens_no_other_database() {
    let db = Database::shared().await;
    let relay = Relay::to(&db).await;
    let riprap = Riprap::start(&relay, &with_token("")).await;
    eventually("the check at the start", async || relay.arrivals().pop()).await;
    let before = relay.arrivals().len();
    assert_is_console(login(&riprap)).await;
    login(&riprap).param("replication", "database").refusal().await.assert_fatal("0A000");
    assert_eq!(relay.arrivals().len(), before);
    db.via(&riprap).password(TOKEN).refusal().await.assert_fatal("28P01");
}

#[tokio::test]
async fn without_a_token_there_is_no_console() {
    let db = Database::shared().await;
    for settings in ["", "[admin]\ntoken = ' '"] {
        let riprap = Riprap::start(&db, settings).await;
        login(&riprap).password(" ").refusal().await.assert_fatal("28P01");
        db.via(&riprap).database("pgbouncer").refusal().await.assert_fatal("3D000");
    }
}

#[tokio::test]
async fn the_console_opens_when_riprap_is_full_or_paused_or_its_server_is_down_or_silent() {
    let (db, folder) = (Database::shared().await, Folder::new());
    let check = async |method: String| {
        let relay = Relay::to(&db).await;
        let limits = "max_clients = 1\nconnect_timeout = '10m'\noutage_timeout = '10m'";
        let riprap = Riprap::start(&relay, &with_token(&format!("{limits}\n{method}"))).await;
        let _only = db.via(&riprap).wire().await;
        db.via(&riprap).refusal().await.assert_fatal("53300");
        let mut console = login(&riprap).wire().await;
        console.run("PAUSE").await;
        assert_is_console(login(&riprap)).await;
        console.run("RESUME").await;
        relay.go_silent();
        assert_is_console(login(&riprap)).await;
        relay.go_down();
        assert_is_console(login(&riprap)).await;
    };
    futures_util::future::join_all(methods(&db, &folder).await.map(check)).await;
}

#[tokio::test]
async fn the_console_has_a_limit_of_its_own_and_leaves_max_clients_to_others() {
    let fixture = Fixture::new("max_clients = 1").await;
    let mut consoles = fixture.login().wires(64).await;
    fixture.login().refusal().await.assert_fatal("53300");
    fixture.client("app").await.assert_usable().await;
    consoles.pop();
    eventually("room on the console", async || fixture.login().attempt().await.ok()).await;
}

#[tokio::test]
async fn a_reload_ends_the_sessions_only_if_it_changes_the_token() {
    let fixture = Fixture::new("").await;
    let (mut reloader, mut other) = (fixture.console().await, fixture.console().await);
    fixture.riprap.rewrite(&with_token("max_clients = 77"));
    reloader.run("RELOAD").await;
    assert!(show(&mut other, "CONFIG", "key value").await.contains(&"max_client_conn 77".into()));

    fixture.riprap.rewrite("[admin]\ntoken = 'another'");
    assert_eq!(reloader.run("RELOAD").await.commands(), ["RELOAD"]);
    for mut console in [reloader, other] {
        console.until_closed().await.assert_fatal("28000");
    }
    fixture.login().refusal().await.assert_fatal("28P01");
    assert_is_console(fixture.login().password("another")).await;
}

#[tokio::test]
async fn a_session_does_not_delay_a_shutdown() {
    let mut fixture = Fixture::new("[runtime]\nshutdown_timeout = '10m'").await;
    let mut console = fixture.console().await;
    fixture.riprap.terminate().await;
    console.until_closed().await.assert_fatal("57P01");
    fixture.riprap.exits_cleanly().await;
}

#[tokio::test]
async fn another_host_is_not_asked_for_the_token_in_clear_text_and_hba_rules_apply() {
    let db = Database::shared().await;
    let start = async |auth: &str| {
        Riprap::start(&db, &with_token(&format!("proxy_protocol_from = ['127.0.0.1']\n[postgres.auth]\n{auth}"))).await
    };
    let from = |riprap: &Riprap, host: &str| login(riprap).behind(format!("PROXY TCP4 {host} 192.0.2.9 1 2\r\n"));
    let riprap = start("").await;
    let refusal = from(&riprap, "192.0.2.1").refusal().await;
    assert_eq!(refusal.assert_fatal("28000").tags(), "E");

    let riprap =
        start("allow_cleartext = true\nhba = ['host pgbouncer all 192.0.2.2/32 reject', 'host all all all md5']").await;
    assert_is_console(from(&riprap, "192.0.2.1")).await;
    from(&riprap, "192.0.2.2").refusal().await.assert_fatal("28000");
}
