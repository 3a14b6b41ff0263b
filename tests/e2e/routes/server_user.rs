//! `server_user`: riprap checks the client, and logs in to the server as another role.

use crate::harness::{Database, Folder, Riprap};

#[tokio::test]
async fn a_client_that_riprap_has_checked_works_as_the_routes_role() {
    let (db, other, folder) = (Database::shared().await, Database::shared().await, Folder::new());
    let users = folder.write("users", format!("\"guest\" \"open\"\n\"{}\" \"{}\"", other.user, other.password));
    let settings = |route: &str| {
        format!("auth = {{ method = 'scram', users_file = {users:?} }}\n[[postgres.routes]]\nuser = 'guest'\n{route}")
    };
    let owner = format!("server_user = '{}'\n", db.user);
    let riprap = Riprap::start(&db, &settings(&format!("{owner}server_password = '{}'", db.password))).await;
    let guest = db.via(&riprap).user("guest").password("open");
    let mut client = guest.wire().await;
    assert_eq!(client.value("SELECT session_user").await, db.user);
    client.run("DISCARD ALL").await;
    assert_eq!(client.value("SELECT session_user").await, db.user);
    guest.clone().password(&db.password).refusal().await.assert_fatal("28P01");

    riprap.reload(&settings(&format!("server_user = '{}'", other.user))).await;
    assert_eq!(client.value("SELECT session_user").await, other.user, "with the password from the users file");

    riprap.reload(&settings(&owner)).await;
    client.start("SELECT 1").await;
    client.until_closed().await.assert_fatal("28P01");
    assert!(guest.refusal().await.error().message().contains("server_password"));
}

#[tokio::test]
async fn a_reload_that_adds_or_removes_the_role_makes_clients_log_in_again() {
    let (db, other, folder) = (Database::shared().await, Database::shared().await, Folder::new());
    let users = folder.write("users", format!(r#""{}" "{}""#, db.user, db.password));
    let scram = format!("auth = {{ method = 'scram', users_file = {users:?} }}\n");
    let role = format!("server_user = '{}'\nserver_password = '{}'", other.user, other.password);
    let riprap = Riprap::start(&db, "").await;
    let (mut idle, mut busy) = (db.via(&riprap).wire().await, db.via(&riprap).wire().await);
    busy.run("BEGIN; SELECT 1").await;

    // riprap has checked neither client.
    riprap.reload(&format!("{scram}{role}")).await;
    assert_eq!(busy.value("SELECT session_user").await, db.user);
    busy.run("COMMIT").await;
    busy.until_closed().await.assert_fatal("57P01");
    idle.start("SELECT session_user").await;
    idle.until_closed().await.assert_fatal("57P01");

    let mut client = db.via(&riprap).wire().await;
    assert_eq!(client.value("SELECT session_user").await, other.user);
    riprap.reload(&scram).await;
    client.start("SELECT session_user").await;
    client.until_closed().await.assert_fatal("57P01");
    assert_eq!(db.via(&riprap).wire().await.value("SELECT session_user").await, db.user);
}

#[tokio::test]
async fn a_client_that_nobody_has_checked_never_gets_the_routes_role() {
    let db = Database::shared().await;
    for (method, extra, is_admitted) in
        [("password", "", false), ("trust", "", false), ("trust", ", allow_trust = true", true)]
    {
        let settings = format!(
            "auth = {{ hba = ['host all all all {method}']{extra} }}\nserver_user = '{}'\nserver_password = '{}'",
            db.user, db.password
        );
        let riprap = Riprap::start(&db, &settings).await;
        match db.via(&riprap).user("anyone").password("anything").attempt().await {
            Ok(_) => assert!(is_admitted, "{method}"),
            Err(refusal) => assert!(refusal.code().unwrap() == "28000" && !is_admitted, "{refusal:?}"),
        }
    }
}
