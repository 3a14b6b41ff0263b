//! Sockets that systemd holds, and passes to each riprap in turn.

use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::process::{Child, Command, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::net::TcpStream;

use super::takeover::Churn;
use super::{assert_says, socket_in};
use crate::harness::{Database, Folder, Port, Process, eventually, wait_until};

/// A riprap that was given two sockets as systemd gives them. A shell moves them into place.
struct Activated(Child);

impl Activated {
    fn start(sockets: [&OwnedFd; 2], db: &Database) -> Self {
        let script = r#"exec 3<&0 4<&1 </dev/null >/dev/null; LISTEN_FDS=2 LISTEN_PID=$$ exec "$@""#;
        let mut command = Command::new("sh");
        command.args(["-c", script, "sh", env!("CARGO_BIN_EXE_riprap"), "run", "--postgres", &db.address.to_string()]);
        command.env("RIPRAP_RUNTIME__TAKEOVER_GRACE", "1h");
        let [first, second] = sockets.map(|socket| socket.try_clone().unwrap());
        Self(command.stdin(first).stdout(second).stderr(Stdio::null()).spawn().unwrap())
    }

    async fn stop(mut self) {
        kill(Pid::from_raw(self.0.id().cast_signed()), Signal::SIGTERM).unwrap();
        assert!(eventually("riprap to exit", async || self.0.try_wait().unwrap()).await.success());
    }
}

impl Drop for Activated {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[tokio::test]
async fn a_restart_under_load_fails_no_connection() {
    let (db, folder) = (Database::shared().await, Folder::new());
    let (tcp, path) = (TcpListener::bind("127.0.0.1:0").unwrap(), socket_in(folder.path(), 1));
    let login = db.at(tcp.local_addr().unwrap());
    let sockets = [&tcp.into(), &UnixListener::bind(&path).unwrap().into()];
    let mut churn = Churn::default();
    churn.add_postgres(login.clone(), "SELECT 1");
    churn.add_postgres(login.socket(path), "SELECT 1");
    for _ in 0..3 {
        let riprap = Activated::start(sockets, &db);
        churn.wait_for_progress().await;
        riprap.stop().await;
    }
}

#[tokio::test]
async fn systemds_sockets_go_to_their_services_by_name_or_by_port() {
    let (db, folder) = (Database::shared().await, Folder::new());
    for names in ["--fdname=admin:postgres", "--fdname=riprap.socket"] {
        let ([admin, postgres], log) = ([Port::reserve(), Port::reserve()], folder.path().join(names));
        let admin_listen = if names.contains("admin") { "127.0.0.1:0".into() } else { admin.address().to_string() };
        let settings = format!("postgres.servers = ['{}']\nadmin.listen = '{admin_listen}'", db.address);
        let mut command = Command::new("systemd-socket-activate");
        command.args([names, "-l", &admin.address().to_string(), "-l", &postgres.address().to_string()]);
        command.args([env!("CARGO_BIN_EXE_riprap"), "run", "--config"]).arg(folder.write("proxy.toml", settings));
        let _process = Process::spawn(&mut command, &log, Signal::SIGKILL);
        wait_until("the sockets to listen", async || TcpStream::connect(postgres.address()).await.is_ok()).await;
        db.at(postgres.address()).wire().await.assert_usable().await;
        let log = std::fs::read_to_string(log).unwrap();
        assert_says(&log, &format!("service=admin address={}", admin.address()));
        assert_eq!(log.matches(" listening ").count(), 2, "{log}");
    }
}
