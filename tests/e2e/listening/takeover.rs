//! `riprap run --takeover` replaces a running riprap, and refuses no connection.

use std::fs::File;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use nix::sys::signal::Signal;
use nix::unistd::Uid;
use rustix::io::{FdFlags, fcntl_setfd};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::JoinSet;

use super::{assert_says, failure, outcome, socket_in};
use crate::harness::amqp::Broker;
use crate::harness::{Database, Folder, Login, Port, Riprap, Wire, wait_until};

/// Clients that each connect, do a little work and leave, over and over. Any error fails the test.
#[derive(Default)]
pub(super) struct Churn {
    rounds: Vec<Arc<AtomicU32>>,
    is_stopping: Arc<AtomicBool>,
    tasks: JoinSet<()>,
}

impl Churn {
    fn add<Round: Future<Output = ()> + Send>(&mut self, round: impl Fn() -> Round + Send + 'static) {
        let (rounds, is_stopping) = (Arc::<AtomicU32>::default(), self.is_stopping.clone());
        self.rounds.push(rounds.clone());
        self.tasks.spawn(async move {
            while !is_stopping.load(Relaxed) {
                let round = round();
                round.await;
                rounds.fetch_add(1, Relaxed);
            }
        });
    }

    pub(super) fn add_postgres(&mut self, login: Login, sql: &'static str) {
        self.add(move || {
            let login = login.clone();
            async move { _ = login.wire().await.run(sql).await }
        });
    }

    fn counts(&self) -> Vec<u32> {
        self.rounds.iter().map(|rounds| rounds.load(Relaxed)).collect()
    }

    pub(super) async fn wait_for_progress(&mut self) {
        let before = self.counts();
        wait_until("every client to make progress", async || {
            assert!(self.tasks.try_join_next().is_none(), "a client failed");
            self.counts().iter().zip(&before).all(|(now, before)| *now > before + 3)
        })
        .await;
    }

    /// How many rounds each client has finished.
    async fn finish(mut self) -> Vec<u32> {
        self.is_stopping.store(true, Relaxed);
        std::mem::take(&mut self.tasks).join_all().await;
        self.counts()
    }
}

async fn assert_ready(admin: SocketAddr) {
    let (mut stream, mut response) = (TcpStream::connect(admin).await.unwrap(), String::new());
    stream.write_all(b"GET /readyz HTTP/1.0\r\n\r\n").await.unwrap();
    stream.read_to_string(&mut response).await.unwrap();
    assert_says(&response, " 200 ");
}

fn settings(port: &Port, folder: &Folder, rest: &str) -> String {
    format!("listen = ['{}', {:?}]\n{rest}", port.address(), folder.path())
}

#[tokio::test]
async fn under_load_no_connection_to_any_listener_fails() {
    let (db, broker, folder) = (Database::shared().await, Broker::shared().await, Folder::new());
    db.run("CREATE TABLE t ()").await;
    let [port, amqp, admin] = [(); 3].map(|()| Port::reserve());
    let rest = format!(
        "[amqp]\nlisten = '{}'\nservers = ['{}']\n[admin]\nlisten = '{}'\n[runtime]\ntakeover_grace = '1h'",
        amqp.address(),
        broker.login().address,
        admin.address()
    );
    let mut riprap = Riprap::start(&db, &settings(&port, &folder, &rest)).await;
    let (tcp, path) = (db.via(&riprap), socket_in(folder.path(), port.address().port()));
    let mut churn = Churn::default();
    for login in [tcp.clone(), tcp.clone(), tcp.clone().socket(path.clone()), tcp.clone().socket(path.clone())] {
        churn.add_postgres(login, "INSERT INTO t DEFAULT VALUES");
    }
    let (login, admin) = (broker.login().at(amqp.address()), admin.address());
    churn.add(move || assert_ready(admin));
    churn.add(move || {
        let login = login.clone();
        async move { login.client().await.close().await }
    });

    for _ in 0..3 {
        let mut open = tcp.wire().await;
        open.run("BEGIN; INSERT INTO t DEFAULT VALUES").await;
        churn.wait_for_progress().await;
        let mut old = riprap;
        riprap = old.successor().await;
        churn.wait_for_progress().await;
        open.run("COMMIT").await;
        drop(open);
        old.exits_cleanly().await;
    }
    churn.wait_for_progress().await;
    let inserts: u32 = churn.finish().await[..4].iter().sum();
    assert_eq!(db.value("SELECT count(*) FROM t").await, (inserts + 3).to_string());
    riprap.terminate().await;
    riprap.exits_cleanly().await;
    assert!(!path.exists());
}

#[tokio::test]
async fn after_the_grace_idle_clients_are_closed_and_transactions_finish_and_can_be_cancelled() {
    let (db, port, folder) = (Database::shared().await, Port::reserve(), Folder::new());
    let mut first = Riprap::start(&db, &settings(&port, &folder, "[runtime]\ntakeover_grace = '100ms'")).await;
    let (mut idle, mut busy) = (db.via(&first).wire().await, db.via(&first).wire().await);
    busy.run("BEGIN").await;
    busy.start("SELECT pg_sleep(600)").await;
    db.wait_for_sleeper().await;

    let mut second = first.successor().await;
    idle.until_closed().await.assert_fatal("57P01");
    // The cancel must not depend on the process in between.
    let third = second.successor().await;
    second.exits_cleanly().await;
    first.terminate().await;
    busy.cancel().await;
    busy.reply().await.assert_error("57014");
    busy.run("ROLLBACK").await;
    first.exits_cleanly().await;
    db.via(&third).socket(socket_in(folder.path(), port.address().port())).wire().await.assert_usable().await;
}

#[tokio::test]
async fn a_pause_succeeds_only_once_the_old_riprap_has_exited() {
    let (db, port, folder) = (Database::shared().await, Port::reserve(), Folder::new());
    let mut old = Riprap::start(&db, &settings(&port, &folder, "[runtime]\ntakeover_grace = '1h'")).await;
    let mut client = db.via(&old).wire().await;
    client.run("BEGIN; SELECT 1").await;
    let new = old.successor().await;
    let (status, body) = new.request("POST", "/pause?for=200ms").await;
    assert_eq!(status, 409, "{body}");
    assert_says(&body, "took over from");

    let leave = async {
        new.wait_for_metric("riprap_paused", &[], 1.0).await;
        client.run("COMMIT").await;
        drop(client);
    };
    tokio::join!(new.command("/pause?for=10m"), leave);
    old.exits_cleanly().await;
}

#[tokio::test]
async fn a_login_that_is_under_way_and_a_connection_in_the_queue_are_both_served() {
    let (db, port, folder) = (Database::shared().await, Port::reserve(), Folder::new());
    let mut old = Riprap::start(&db, &settings(&port, &folder, "[runtime]\ntakeover_grace = '1h'")).await;
    let accepted = Wire::open(old.address).await;
    old.wait_until_idle().await;
    let mut new = old.successor().await;
    new.process.signal(Signal::SIGSTOP);
    let queued = Wire::open(old.address).await;
    db.via(&old).attempt_on(accepted).await.unwrap().assert_usable().await;
    old.exits_cleanly().await;
    new.process.signal(Signal::SIGCONT);
    db.via(&new).attempt_on(queued).await.unwrap().assert_usable().await;
}

#[tokio::test]
async fn a_riprap_that_must_not_take_over_leaves_the_old_one_serving() {
    let (db, port, folder) = (Database::shared().await, Port::reserve(), Folder::new());
    let mut old = Riprap::start(&db, &settings(&port, &folder, "")).await;
    let with = |rest: &str| format!("[postgres]\n{}", settings(&port, &folder, rest));
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();

    assert_says(&failure(&[], &with("")).await, "Address already in use");
    assert_says(&failure(&["--takeover"], &with("max_clients = 'many'")).await, "postgres.max_clients");
    let clash = with(&format!("[admin]\nlisten = '{}'", taken.local_addr().unwrap()));
    assert_says(&failure(&["--takeover"], &clash).await, "(admin.listen): Address already in use");
    old.wait_for_log(&["a takeover failed"]).await;
    let unrelated = format!("postgres.listen = '127.0.0.1:0'\nadmin.listen = '{}'", old.admin);
    assert_says(&failure(&["--takeover"], &unrelated).await, "Address already in use");
    old.command("/pause").await;
    assert_says(&failure(&["--takeover"], &with("")).await, "resume it first");
    old.command("/resume").await;

    let path = socket_in(folder.path(), port.address().port());
    db.via(&old).wire().await.assert_usable().await;
    db.via(&old).socket(path.clone()).wire().await.assert_usable().await;

    // A successor may listen on less, and then the rest is closed.
    old.rewrite(&format!("listen = '{}'", port.address()));
    let new = old.successor().await;
    old.exits_cleanly().await;
    assert!(!path.exists());
    db.via(&new).wire().await.assert_usable().await;
}

#[tokio::test]
#[ignore = "needs root, to run riprap as two users; scripts/test runs it then"]
async fn another_user_cannot_take_over() {
    assert!(Uid::effective().is_root());
    let (db, port) = (Database::shared().await, Port::reserve());
    let old = Riprap::start(&db, &format!("listen = '{}'", port.address())).await;
    // The other user may be unable to enter the folder of the build, so it gets the program as an open file.
    let program = File::open(env!("CARGO_BIN_EXE_riprap")).unwrap();
    fcntl_setfd(&program, FdFlags::empty()).unwrap();
    let mut command = Command::new(format!("/proc/self/fd/{}", program.as_raw_fd()));
    command.args(["run", "--takeover", "--listen", &port.address().to_string()]).uid(65534).current_dir("/");
    assert_says(&outcome(&mut command).await.1, "both must run as the same user");
    old.wait_for_log(&["refused a takeover"]).await;
    db.via(&old).wire().await.assert_usable().await;
}
