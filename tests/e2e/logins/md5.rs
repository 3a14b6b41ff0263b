//! Users of whom riprap knows only an MD5 hash.

use super::{listing, stored_hash};
use crate::cli::{finish, riprap};
use crate::harness::{Database, Folder, Postgres, Riprap};

async fn rehash(db: &Database, method: &str) -> String {
    let sql = format!("SET password_encryption = '{method}'; ALTER ROLE {} PASSWORD '{}'", db.user, db.password);
    db.admin().await.run(sql).await;
    stored_hash(db).await
}

#[tokio::test]
async fn an_md5_line_gets_a_warning_and_serves_while_the_server_has_the_same_hash() {
    let (server, folder) = (Postgres::new().await, Folder::new());
    let (old, other) = (server.database().await, server.database().await);
    server.set_hba("host all all 127.0.0.1/32 md5").await;
    let hash = rehash(&old, "md5").await;
    let settings = listing(&old, &hash, &folder) + "auth.login_cache = 0\n";
    folder.write("users.txt", format!("\"{}\" \"{hash}\"\n\"{}\" \"{}\"\n", old.user, other.user, other.password));

    let file = folder.write("proxy.toml", format!("[postgres]\n{settings}"));
    let (code, output) = finish(riprap(&["check", "--config"]).arg(file)).await;
    assert!(code == 0 && output.contains(&format!("line 1: the user \"{}\" has only an MD5", old.user)), "{output}");
    let proxy = Riprap::start(&old, &settings).await;
    proxy.wait_for_log(&["WARN", "MD5", &old.user]).await;
    other.via(&proxy).wire().await.assert_usable().await;
    old.via(&proxy).wire().await.assert_usable().await;
    old.via(&proxy).password("wrong").refusal().await.assert_fatal("28P01");

    proxy.reload(&format!("{settings}auth.hba = ['host all all all scram-sha-256']")).await;
    old.via(&proxy).refusal().await.assert_fatal("28P01");
    proxy.wait_for_log(&["cannot satisfy a scram-sha-256 rule", &old.user]).await;

    proxy.reload(&settings).await;
    rehash(&old, "scram-sha-256").await;
    old.via(&proxy).refusal().await.assert_fatal("28000");
    proxy.wait_for_log(&["refused a login", "only an MD5 hash"]).await;
    assert!(!proxy.log().contains(&hash));
}

#[tokio::test]
async fn auth_query_may_find_an_md5_hash_and_outranks_an_md5_line() {
    let (server, folder) = (Postgres::new().await, Folder::new());
    let (db, lookup) = (server.database().await, server.database().await);
    server.set_hba("host all all 127.0.0.1/32 md5").await;
    lookup.alter_role("SUPERUSER").await;
    let line = format!("\"{}\" \"{}\"\n", lookup.user, rehash(&lookup, "md5").await);
    let hash = rehash(&db, "md5").await;
    let settings = listing(&db, "", &folder) + &format!("auth.auth_user = '{}'", lookup.user);
    folder.write("users.txt", &line);
    let riprap = Riprap::start(&db, &settings).await;
    assert_eq!(db.via(&riprap).wire().await.greeting.0[0].number(), 5);

    folder.write("users.txt", format!("{line}\"{}\" \"{hash}\"", db.user));
    riprap.reload(&settings).await;
    rehash(&db, "scram-sha-256").await;
    let mut client = db.via(&riprap).wire().await;
    assert_eq!(client.greeting.0[0].number(), 10);
    client.assert_usable().await;
}
