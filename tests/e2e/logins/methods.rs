//! What `trust`, `peer` and the password methods ask of a client, and that none outranks the server.

use nix::unistd::{Uid, User};

use super::{listing, stored_hash};
use crate::harness::{Database, Folder, Login, Postgres, Riprap};

const TRUST: &str = "auth.hba = ['host all all all trust']\n";

fn own_name() -> String {
    User::from_uid(Uid::effective()).unwrap().unwrap().name
}

async fn is_asked_for_password(login: Login) -> bool {
    let mut client = login.wire().await;
    client.assert_usable().await;
    client.greeting.all('R').count() > 1
}

#[tokio::test]
async fn trust_does_not_lend_a_client_the_password_that_the_server_asks_for() {
    let (db, folder) = (Database::shared().await, Folder::new());
    let hash = stored_hash(&db).await;
    for (secret, allow_trust) in [(None, false), (None, true), (Some(&db.password), false), (Some(&hash), true)] {
        let users = secret.map(|secret| listing(&db, secret, &folder)).unwrap_or_default();
        let riprap = Riprap::start(&db, &format!("{TRUST}auth.allow_trust = {allow_trust}\n{users}")).await;
        assert!(is_asked_for_password(db.via(&riprap)).await);
        db.via(&riprap).password("wrong").refusal().await.assert_fatal("28P01");
    }
}

#[tokio::test]
async fn with_allow_trust_a_listed_password_serves_while_the_server_accepts_it() {
    let (db, folder) = (Database::shared().await, Folder::new());
    let users = listing(&db, &db.password, &folder);
    let riprap = Riprap::start(&db, &format!("{TRUST}auth.allow_trust = true\nauth.login_cache = 0\n{users}")).await;
    assert!(!is_asked_for_password(db.via(&riprap).password("")).await);
    db.via(&riprap).user("unlisted").refusal().await.assert_fatal("28000");
    db.alter_role("NOLOGIN").await;
    db.via(&riprap).refusal().await.assert_fatal("28000");
}

#[tokio::test]
async fn under_scram_only_a_user_that_auth_query_knows_is_trusted() {
    let server = Postgres::new().await;
    let db = server.database().await;
    server.set_hba("host all all 127.0.0.1/32 trust").await;
    db.alter_role("PASSWORD NULL").await;
    let no_row = "SELECT usename, passwd FROM pg_shadow WHERE usename = $1 AND NOT usesuper";
    let row_of_nulls = format!("SELECT found.* FROM (SELECT) one LEFT JOIN ({no_row}) found ON true");
    for query in [no_row, &row_of_nulls] {
        let auth = format!("auth.method = 'scram'\nauth.auth_user = 'postgres'\nauth.auth_query = '{query}'");
        let riprap = Riprap::start(&db, &format!("{TRUST}{auth}")).await;
        assert!(!is_asked_for_password(db.via(&riprap)).await);
        db.via(&riprap).user("postgres").refusal().await.assert_fatal("28000");
    }
}

#[tokio::test]
async fn trust_does_not_lend_a_client_the_server_user_of_its_route() {
    let (db, folder) = (Database::shared().await, Folder::new());
    let users = listing(&db, &db.password, &folder);
    folder.write("users.txt", format!("\"{}\" \"{}\"\n\"guest\" \"own\"", db.user, db.password));
    let route = format!("[[postgres.routes]]\nuser = 'guest'\nserver_user = '{}'", db.user);
    let riprap = Riprap::start(&db, &format!("{TRUST}{users}{route}")).await;
    assert!(is_asked_for_password(db.via(&riprap).user("guest").password("own")).await);
    db.via(&riprap).user("guest").password("wrong").refusal().await.assert_fatal("28P01");
}

#[tokio::test]
async fn a_password_rule_holds_even_if_the_server_asks_for_none() {
    let (server, folder) = (Postgres::new().await, Folder::new());
    let db = server.database().await;
    server.set_hba("host all all 127.0.0.1/32 trust").await;
    let rules = "auth.hba = ['host all all 127.0.0.2/32 trust', 'host all all all md5']\nauth.allow_trust = true\n";
    let riprap = Riprap::start(&db, rules).await;
    assert!(!is_asked_for_password(db.via(&riprap).source([127, 0, 0, 2])).await);
    assert!(db.via(&riprap).refusal().await.assert_fatal("28000").error().message().contains("checks none"));

    riprap.reload(&(listing(&db, &db.password, &folder) + rules)).await;
    assert!(is_asked_for_password(db.via(&riprap)).await);
    db.via(&riprap).password("wrong").refusal().await.assert_fatal("28P01");

    riprap.reload(&(listing(&db, "", &folder) + rules)).await;
    assert!(!is_asked_for_password(db.via(&riprap).source([127, 0, 0, 2])).await);
    db.via(&riprap).password("").refusal().await.assert_fatal("28P01");
}

#[tokio::test]
async fn peer_admits_the_users_that_a_system_user_is_mapped_to() {
    let (db, folder) = (Database::shared().await, Folder::new());
    let maps = folder.write("ident", format!("ours \"{}\" {}\n", own_name(), db.user));
    let common = format!("listen = ['127.0.0.1:0', '{}:6432']\nauth.ident_file = {maps:?}\n", folder.path().display());
    let mapped = common.clone() + "auth.hba = ['local all all peer map=ours']\n";
    let riprap = Riprap::start(&db, &mapped).await;
    let local = || db.via(&riprap).socket(folder.path().join(".s.PGSQL.6432"));
    assert!(is_asked_for_password(local()).await, "riprap has no password for the server");
    db.via(&riprap).refusal().await.assert_fatal("28000");

    let users = listing(&db, &db.password, &folder);
    riprap.reload(&(mapped + &users)).await;
    assert!(!is_asked_for_password(local()).await);

    riprap.reload(&(common + "auth.hba = ['local all all peer']\n" + &users)).await;
    let refusal = local().refusal().await.assert_fatal("28000").error();
    assert_eq!(refusal.message(), format!("Peer authentication failed for user \"{}\"", db.user));
}

#[tokio::test]
async fn a_server_that_knows_ripraps_system_user_admits_only_clients_that_are_that_user() {
    let (server, folder) = (Postgres::new().await, Folder::new());
    let (db, name) = (server.database().await, own_name());
    let mut admin = server.admin().await;
    admin.query(format!("CREATE ROLE \"{name}\" LOGIN")).await;
    server.write("pg_hba.conf", &format!("local {} all peer\nlocal all all trust\n", db.name));
    server.reload().await;
    let socket = format!("{}:{}", admin.value("SHOW unix_socket_directories").await, server.address().port());
    let common = format!("servers = ['{socket}']\nlisten = ['127.0.0.1:0', '{}:6432']\n", folder.path().display());
    let riprap = Riprap::start(&db, &common).await;
    let login = db.via(&riprap).user(&name);
    assert!(login.refusal().await.assert_fatal("28000").error().message().contains("system user"));

    riprap.reload(&(common + "auth.hba = ['local all all peer']")).await;
    assert!(!is_asked_for_password(login.socket(folder.path().join(".s.PGSQL.6432"))).await);
}

#[tokio::test]
async fn with_tls_off_a_client_that_prefers_it_matches_hostnossl() {
    let db = Database::shared().await;
    let riprap = Riprap::start(&db, "tls.enable = false\nauth.hba = ['hostnossl all all all md5']").await;
    assert_eq!(super::psql(&db.via(&riprap), "sslmode=prefer").await, Ok(()));
    super::assert_says(super::psql(&db.via(&riprap), "sslmode=require").await, "does not support SSL");
}
