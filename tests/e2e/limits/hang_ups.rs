//! A client that hangs up while it waits runs nothing, however much it has sent.

use std::time::Duration;

use crate::harness::frontend::*;
use crate::harness::{Certificate, Database, Folder, Riprap, Tls, Wire};

const MIB: usize = 1 << 20;

struct Fixture {
    db: Database,
    riprap: Riprap,
    certificate: Certificate,
    /// It holds the only connection.
    holder: Wire,
    _folder: Folder,
}

impl Fixture {
    async fn new(max_memory: &str) -> Self {
        let (db, folder, certificate) = (Database::shared().await, Folder::new(), Certificate::new("localhost"));
        db.run("CREATE TABLE t (n int)").await;
        let settings = format!("max_connections = 1\nconnect_timeout = '10m'\nmax_memory = '{max_memory}'\n");
        let riprap = Riprap::start(&db, &(settings + &crate::gateway::tls::serving(&certificate, &folder))).await;
        let mut holder = db.via(&riprap).wire().await;
        holder.hold_connection().await;
        Self { db, riprap, certificate, holder, _folder: folder }
    }

    /// A client that has sent as much of `bytes` as riprap and the kernel take, and waits in the pool.
    async fn waiter(&self, bytes: &[u8], is_tls: bool) -> Wire {
        let login = self.db.via(&self.riprap);
        let mut client = if is_tls { login.tls(Tls::Requested, &self.certificate) } else { login }.wire().await;
        tokio::select! {
            () = client.send([bytes]) => {}
            () = self.riprap.wait_for_backpressure() => {}
        }
        self.riprap.wait_for_waiters(1).await;
        client
    }

    async fn rows(&mut self) -> String {
        self.holder.run("COMMIT").await;
        self.holder.value("SELECT count(*) FROM t").await
    }
}

fn insert(padding: usize) -> Vec<u8> {
    query(format!("INSERT INTO t VALUES (1) --{}", "x".repeat(padding)))
}

fn requests() -> [Vec<u8>; 4] {
    let large_bind = [parse("", "INSERT INTO t VALUES (length($1))"), bind("", "", &[&"x".repeat(2 * MIB)])];
    [
        insert(2 * MIB),
        [large_bind.concat(), execute(""), sync()].concat(),
        insert(0).repeat(10_000),
        insert(10_000).repeat(2000),
    ]
}

#[tokio::test]
async fn it_leaves_the_queue_whether_or_not_riprap_has_room_to_read_on() {
    for max_memory in ["256MiB", "6MiB"] {
        let mut fixture = Fixture::new(max_memory).await;
        for (index, bytes) in requests().iter().enumerate() {
            drop(fixture.waiter(bytes, index % 2 == 1).await);
            fixture.riprap.wait_for_waiters(0).await;
        }
        assert_eq!(fixture.rows().await, "0");
    }
}

#[tokio::test]
async fn nothing_runs_if_the_connection_comes_free_just_after_the_hang_up() {
    for bytes in requests() {
        let mut fixture = Fixture::new("6MiB").await;
        drop(fixture.waiter(&bytes, false).await);
        assert_eq!(fixture.rows().await, "0");
    }
}

#[tokio::test]
async fn a_driver_that_gives_up_with_a_terminate_runs_nothing() {
    let mut fixture = Fixture::new("256MiB").await;
    let mut client = fixture.waiter(&insert(0), false).await;
    fixture.riprap.wait_out(Duration::from_millis(25)).await;
    client.send([terminate()]).await;
    drop(client);
    fixture.riprap.wait_until_idle().await;
    assert_eq!(fixture.rows().await, "0");
}

#[tokio::test]
async fn a_client_that_is_probed_and_stays_gets_its_answer() {
    let mut fixture = Fixture::new("6MiB").await;
    let bytes = insert(3 * MIB / 2);
    let mut client = fixture.waiter(&bytes[..MIB + 1000], false).await;
    assert_eq!(client.until('S').await.parameter("standard_conforming_strings").as_deref(), Some("on"));
    fixture.holder.run("COMMIT").await;
    assert_eq!(client.request([&bytes[MIB + 1000..]]).await.commands(), ["INSERT 0 1"]);
}

#[tokio::test]
async fn a_request_behind_a_login_that_waits_does_not_run() {
    let db = Database::shared().await;
    db.run("CREATE TABLE t (n int)").await;
    let riprap = Riprap::start(&db, "connect_timeout = '10m'\nauth.login_cache = 0").await;
    let mut other = db.via(&riprap).wire().await;
    other.assert_usable().await;
    riprap.command("/pause").await;
    let client = db.via(&riprap).pipeline(&[insert(2000)]).await;
    riprap.wait_out(Duration::from_secs(1)).await;
    drop(client);
    riprap.command("/resume").await;
    riprap.wait_for_metric("riprap_postgres_clients", &[], 1.0).await;
    riprap.wait_until_idle().await;
    assert_eq!(other.value("SELECT count(*) FROM t").await, "0");
}
