//! Clients and servers on Unix sockets.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{UnixListener, UnixStream};

use nix::unistd::{Gid, Uid, User};

use super::{assert_says, failure, libpq, socket_in};
use crate::harness::{Certificate, Database, Folder, Port, Postgres, Riprap, run};

/// A riprap whose `postgres.listen` has a TCP port and `folder`.
async fn start(db: &Database, folder: &Folder, settings: &str) -> Riprap {
    Riprap::start(db, &format!("listen = ['127.0.0.1:0', {:?}]\n{settings}", folder.path())).await
}

#[tokio::test]
async fn psql_connects_by_the_folder_with_no_tls_and_the_file_goes_at_exit() {
    let (db, folder) = (Database::shared().await, Folder::new());
    let group = if Uid::effective().is_root() { 1 } else { Gid::effective().as_raw() };
    let mut riprap =
        start(&db, &folder, &format!("socket_mode = '0760'\nsocket_group = '{group}'\ntls.require = true")).await;
    let path = socket_in(folder.path(), riprap.address.port());
    let file = fs::metadata(&path).unwrap();
    assert_eq!((file.mode() & 0o777, file.gid()), (0o760, group));

    assert_eq!(run(libpq("psql", &db.via(&riprap), folder.path()).args(["-XAtc", "SELECT 42"])).await, "42\n");
    db.via(&riprap).refusal().await.assert_fatal("28000");
    db.via(&riprap).socket(path.clone()).password("wrong").refusal().await.assert_fatal("28P01");
    riprap.wait_for_log(&["refused a login", r#""address":"unix""#]).await;

    riprap.terminate().await;
    riprap.exits_cleanly().await;
    assert!(!path.exists());
}

#[tokio::test]
async fn a_stale_socket_is_replaced_but_never_a_live_one_or_another_file() {
    let (db, folder) = (Database::shared().await, Folder::new());
    let [stale, live, other] = [1, 2, 3].map(|port| socket_in(folder.path(), port));
    // It never listens: a child that another test forks could keep it alive for a moment.
    let socket = socket2::Socket::new(socket2::Domain::UNIX, socket2::Type::STREAM, None).unwrap();
    socket.bind(&socket2::SockAddr::unix(&stale).unwrap()).unwrap();
    drop(socket);
    let riprap = Riprap::start(&db, &format!("listen = ['127.0.0.1:0', {stale:?}]")).await;
    db.via(&riprap).socket(stale.clone()).wire().await.assert_usable().await;

    let owner = UnixListener::bind(&live).unwrap();
    fs::write(&other, "mine").unwrap();
    for (path, words) in [
        (&stale, "Address already in use"),
        (&live, "Address already in use"),
        (&other, "not a socket"),
        (&folder.path().join("missing"), "its folder does not exist"),
    ] {
        assert_says(&failure(&[], &format!("postgres.listen = {path:?}")).await, words);
    }
    UnixStream::connect(&live).unwrap();
    owner.accept().unwrap();
    assert_eq!(fs::read(&other).unwrap(), b"mine");
    db.via(&riprap).socket(stale).wire().await.assert_usable().await;
    let settings = format!("[postgres]\nlisten = {:?}\nsocket_group = 'no such'", folder.path());
    assert_says(&failure(&[], &settings).await, "there is no group");
}

#[tokio::test]
async fn a_server_on_a_unix_socket_serves_queries_cancels_notifications_and_look_ups() {
    let (mut server, folder) = (Postgres::with_tls(&Certificate::new("localhost")).await, Folder::new());
    let db = server.database().await;
    db.run("CREATE TABLE t (n int)").await;
    let settings = format!("servers = [{:?}]\nserver_tls.mode = 'require'", server.socket());
    let riprap = start(&db, &folder, &settings).await;
    let login = db.via(&riprap).socket(socket_in(folder.path(), riprap.address.port()));
    let (mut client, mut listener) = (login.wire().await, login.wire().await);
    assert_eq!(client.value("SELECT inet_server_addr() IS NULL").await, "t");

    client.start("SELECT pg_sleep(600)").await;
    db.wait_for_sleeper().await;
    login.cancel(&client).await;
    client.reply().await.assert_error("57014");

    listener.run("LISTEN news").await;
    client.run("NOTIFY news").await;
    listener.until('A').await;

    client.run("BEGIN").await;
    client.run("INSERT INTO t VALUES (1)").await;
    server.restart().await;
    client.run("COMMIT").await;
    assert_eq!(client.value("SELECT count(*) FROM t").await, "1");
}

#[tokio::test]
async fn a_servers_local_rule_admits_nobody_whom_it_was_not_written_for() {
    let (server, folder, port) = (Postgres::new().await, Folder::new(), Port::reserve());
    let (db, own) = (server.database().await, User::from_uid(Uid::effective()).unwrap().unwrap().name);
    server.admin().await.query(format!(r#"CREATE ROLE "{own}" LOGIN"#)).await;
    let servers = format!("servers = [{:?}]", server.socket());
    let riprap = start(&db, &folder, &format!("{servers}\nproxy_protocol_from = ['127.0.0.2']")).await;
    let (tcp, path) = (db.via(&riprap).password("none"), socket_in(folder.path(), riprap.address.port()));

    tcp.wire().await.assert_usable().await;
    let remote = tcp.clone().source([127, 0, 0, 2]).behind("PROXY TCP4 192.0.2.1 192.0.2.2 1 2\r\n");
    assert_says(remote.refusal().await.assert_fatal("28000").error().message(), "asks riprap for no password");

    // This vouches for riprap's own system user alone.
    server.set_local_hba(&format!(r#"local all "{own}" peer"#)).await;
    assert_says(tcp.clone().user(&own).refusal().await.assert_fatal("28000").error().message(), "system user in place");
    tcp.user(&own).socket(path).wire().await.assert_usable().await;

    let listen = format!("listen = ['0.0.0.0:{}', {:?}]", port.address().port(), folder.path());
    let public = Riprap::start(&db, &format!("{servers}\n{listen}")).await;
    db.via(&public).refusal().await.assert_fatal("28000");
    db.via(&public).socket(socket_in(folder.path(), port.address().port())).wire().await.assert_usable().await;
}

#[tokio::test]
async fn a_servers_peer_rule_with_a_map_is_not_taken_for_trust() {
    let (server, folder) = (Postgres::new().await, Folder::new());
    let (db, own) = (server.database().await, User::from_uid(Uid::effective()).unwrap().unwrap().name);
    db.alter_role("REPLICATION").await;
    server.write("pg_ident.conf", &format!(r#"pooler "{own}" "{}""#, db.user));
    server.set_local_hba("local all all peer map=pooler").await;
    let riprap = start(&db, &folder, &format!("servers = [{:?}]", server.socket())).await;
    let path = socket_in(folder.path(), riprap.address.port());
    for login in [db.via(&riprap), db.via(&riprap).param("replication", "database")] {
        login.clone().socket(path.clone()).wire().await.assert_usable().await;
        assert_says(login.refusal().await.assert_fatal("28000").error().message(), "system user in place");
    }
}
