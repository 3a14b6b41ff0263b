//! The default login: riprap checks the client's password by logging in to the server with it.

use std::time::Duration;

use crate::harness::{Database, Postgres, Relay, Riprap, wait_until};

#[tokio::test]
async fn a_wrong_password_never_gets_a_pooled_connection() {
    let db = Database::shared().await;
    let riprap = Riprap::start(&db, "max_connections = 1").await;
    let mut good = db.via(&riprap).wire().await;
    let backend = good.backend().await;

    let longer = format!("{}x", db.password);
    for wrong in ["not-the-secret", "", &db.password[..3], &longer] {
        let refusal = db.via(&riprap).password(wrong).refusal().await;
        assert_eq!(refusal.assert_fatal("28P01").tags(), "RE");
    }
    assert_eq!(db.via(&riprap).wire().await.backend().await, backend);
    for secret in ["not-the-secret", &db.password] {
        assert!(!riprap.log().contains(secret));
    }
}

#[tokio::test]
async fn a_rotated_password_takes_over_even_with_the_pool_used_up() {
    let db = Database::shared().await;
    let riprap = Riprap::start(&db, "max_connections = 1").await;
    let mut old_client = db.via(&riprap).wire().await;
    old_client.hold_connection().await;

    db.alter_role("PASSWORD 'rotated'").await;
    let mut new_client = db.via(&riprap).password("rotated").wire().await;
    db.via(&riprap).refusal().await.assert_fatal("28P01");
    old_client.run("COMMIT").await;
    old_client.assert_usable().await;
    new_client.assert_usable().await;
}

#[tokio::test]
async fn a_remembered_password_costs_the_server_no_login() {
    let db = Database::shared().await;
    let relay = Relay::to(&db).await;
    let riprap = Riprap::start(&relay, "auth.login_cache = '10m'").await;
    db.via(&riprap).wire().await.assert_usable().await;
    let dials = relay.arrivals().len();
    for _ in 0..10 {
        db.via(&riprap).wire().await;
    }
    assert_eq!(relay.arrivals().len(), dials);
}

#[tokio::test]
async fn a_remembered_password_is_checked_again_after_login_cache() {
    let db = Database::shared().await;
    let riprap = Riprap::start(&db, "auth.login_cache = '300ms'").await;
    let login = db.via(&riprap);
    let mut old_client = login.wire().await;
    old_client.assert_usable().await;
    db.alter_role("PASSWORD 'rotated'").await;
    wait_until("the old password to lapse", async || login.attempt().await.is_err()).await;
    login.refusal().await.assert_fatal("28P01");
    old_client.assert_usable().await;
}

#[tokio::test]
async fn different_passwords_are_checked_one_at_a_time() {
    let db = Database::shared().await;
    let relay = Relay::to(&db).await;
    let riprap = Riprap::start(&relay, "auth.login_cache = '10m'").await;
    db.via(&riprap).wire().await.assert_usable().await;
    let dials = relay.arrivals().len();

    relay.hold_new_connections();
    let mut guesses = Vec::new();
    for n in 0..8 {
        guesses.push(db.via(&riprap).password(&format!("guess-{n}")).pipeline(&[]).await);
    }
    riprap.wait_until_idle().await;
    wait_until("the first check", async || relay.arrivals().len() > dials).await;
    db.via(&riprap).wire().await.assert_usable().await;
    assert_eq!(relay.arrivals().len(), dials + 1);
    relay.heal();
    for mut guess in guesses {
        guess.until_closed().await.assert_fatal("28P01");
    }
}

#[tokio::test]
async fn once_the_server_refuses_the_remembered_password_only_connected_clients_are_served() {
    let db = Database::shared().await;
    let riprap = Riprap::start(&db, "server_lifetime = '500ms'").await;
    let (mut a, mut b) = (db.via(&riprap).wire().await, db.via(&riprap).wire().await);
    a.hold_connection().await;
    db.alter_role("PASSWORD 'rotated'").await;

    // B's dial is refused, so it waits for the connection that is left.
    b.start("SELECT 'served'").await;
    assert!(riprap.wait_for_event("error").await.to_string().contains(&db.user));
    db.via(&riprap).refusal().await.assert_fatal("28P01");
    riprap.wait_out(Duration::from_millis(500)).await;
    a.run("COMMIT").await;
    assert_eq!(b.reply().await.value(), "served");
    a.assert_usable().await;

    db.terminate_backends().await;
    a.start("SELECT 1").await;
    a.until('E').await.assert_error("28P01");
    assert!(riprap.events("connection_failed").is_empty());
}

#[tokio::test]
async fn permanent_refusals_come_at_once_and_are_no_outage() {
    let (db, closed, disabled) = (Database::shared().await, Database::shared().await, Database::shared().await);
    closed.run(&format!("REVOKE CONNECT ON DATABASE {} FROM PUBLIC", closed.name)).await;
    disabled.alter_role("NOLOGIN").await;
    let relay = Relay::to(&db).await;
    let riprap = Riprap::start(&relay, "connect_timeout = '5m'").await;
    db.via(&riprap).wire().await;

    for (login, code) in [
        (db.via(&riprap).database("absent"), "3D000"),
        (db.via(&riprap).database(&closed.name), "42501"),
        (db.via(&riprap).user("nobody"), "28P01"),
        (disabled.via(&riprap), "28000"),
    ] {
        let dials = relay.arrivals().len();
        let error = login.refusal().await.assert_fatal(code).error();
        // One dial learns that the server wants a password, and one offers it.
        assert!(relay.arrivals().len() <= dials + 2, "{code} was retried");
        let mut direct = login;
        direct.address = db.address;
        assert_eq!(error, direct.refusal().await.error());
    }
    assert!(riprap.events("connection_failed").is_empty());
}

#[tokio::test]
async fn the_server_may_ask_for_md5_or_a_clear_password() {
    let server = Postgres::new().await;
    let db = server.database().await;
    let rehash = format!("SET password_encryption = md5; ALTER ROLE {} PASSWORD '{}'", db.user, db.password);
    db.admin().await.run(rehash).await;
    for (method, number) in [("md5", 5), ("password", 3)] {
        server.set_hba(&format!("host all all 127.0.0.1/32 {method}")).await;
        assert_eq!(db.direct().wire().await.greeting.0[0].number(), number);
        let riprap = Riprap::start(&db, "").await;
        db.via(&riprap).password("wrong").refusal().await.assert_fatal("28P01");
        db.via(&riprap).wire().await.assert_usable().await;
    }
}

#[tokio::test]
async fn a_trusting_server_admits_clients_only_on_loopback_or_with_allow_trust() {
    let server = Postgres::new().await;
    let db = server.database().await;
    server.set_hba(&format!("host {} {} 127.0.0.1/32 trust", db.name, db.user)).await;
    for settings in ["", "listen = '0.0.0.0:0'\nauth.allow_trust = true"] {
        let riprap = Riprap::start(&db, settings).await;
        for _ in 0..2 {
            let mut client = db.via(&riprap).password("").wire().await;
            assert_eq!(client.greeting.one('R').number(), 0, "asked for a password");
            client.assert_usable().await;
        }
    }
    let exposed = Riprap::start(&db, "listen = '0.0.0.0:0'").await;
    let refusal = db.via(&exposed).refusal().await;
    assert!(format!("{:?}", refusal.assert_fatal("28000")).contains("allow_trust"), "{refusal:?}");
}

#[tokio::test]
async fn a_server_that_stops_trusting_is_obeyed() {
    let server = Postgres::new().await;
    let db = server.database().await;
    server.set_hba(&format!("host {} {} 127.0.0.1/32 trust", db.name, db.user)).await;
    let riprap = Riprap::start(&db, "auth.login_cache = '300ms'").await;
    let wrong_password = db.via(&riprap).password("wrong");
    wrong_password.wire().await.assert_usable().await;

    server.set_hba("host all all 127.0.0.1/32 scram-sha-256").await;
    wait_until("trust to lapse", async || wrong_password.attempt().await.is_err()).await;
    db.via(&riprap).wire().await.assert_usable().await;
    wrong_password.refusal().await.assert_fatal("28P01");
}

#[tokio::test]
async fn odd_names_and_passwords_stay_text() {
    let db = Database::shared().await;
    let (name, password) = (format!("{} \"é'; --\\", db.user), "pä ß'\u{a0}\\");
    let quoted = format!("\"{}\"", name.replace('"', "\"\""));
    let mut admin = db.admin().await;
    admin.run(format!("CREATE ROLE {quoted} LOGIN PASSWORD $${password}$$")).await;
    admin.run(format!("CREATE DATABASE {quoted} TEMPLATE template0")).await;
    let riprap = Riprap::start(&db, "").await;

    let mut client = db.via(&riprap).user(&name).database(&name).password(password).wire().await;
    assert_eq!(client.run("SELECT user, current_database()").await.rows(), [[name.clone(), name.clone()]]);
    // With no database named, Postgres takes the user's name.
    let mut client = db.via(&riprap).user(&name).database("").password(password).wire().await;
    assert_eq!(client.value("SELECT current_database()").await, name);
}
