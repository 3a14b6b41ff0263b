//! `riprap top`, in a pseudo-terminal whose screen an emulator keeps.

use std::fs::File;
use std::io::{Read, Write};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::process::{Child, Command};
use std::sync::{Arc, Mutex};

use nix::pty::openpty;
use nix::sys::signal::{Signal, kill};
use nix::sys::termios::{LocalFlags, tcgetattr};
use nix::unistd::Pid;
use tokio::time::{Duration, Instant, sleep};

use super::command::at;
use super::{Fixture, assert_has, serverless};
use crate::harness::{Port, Riprap, TIMEOUT, eventually, wait_until};

struct Top {
    child: Child,
    keyboard: File,
    terminal: OwnedFd,
    emulator: Arc<Mutex<vt100::Parser>>,
}

impl Top {
    fn start(admin: SocketAddr) -> Self {
        let pty = openpty(None, None).unwrap();
        let end = || pty.slave.try_clone().unwrap();
        // `setsid -c` makes this its controlling terminal, in place of the one in which the tests may run.
        let mut command = Command::new("setsid");
        command.args(["-c", env!("CARGO_BIN_EXE_riprap"), "top", "--admin", &admin.to_string()]).env("TERM", "xterm");
        let child = command.stdin(end()).stdout(end()).stderr(end()).spawn().unwrap();
        let (keyboard, emulator) = (File::from(pty.master), Arc::new(Mutex::new(vt100::Parser::default())));
        let (mut output, screen, mut bytes) = (keyboard.try_clone().unwrap(), emulator.clone(), [0; 4096]);
        std::thread::spawn(move || {
            while let Ok(length @ 1..) = output.read(&mut bytes) {
                screen.lock().unwrap().process(&bytes[..length]);
            }
        });
        let top = Self { child, keyboard, terminal: pty.slave, emulator };
        top.resize(30, 160);
        top
    }

    async fn shows(&self, parts: &[&str]) {
        let deadline = Instant::now() + TIMEOUT;
        loop {
            let screen = self.emulator.lock().unwrap().screen().contents();
            if parts.iter().all(|part| screen.contains(part)) {
                return;
            }
            assert!(Instant::now() < deadline, "the screen lacks some of {parts:?}:\n{screen}");
            sleep(Duration::from_millis(20)).await;
        }
    }

    fn press(&mut self, keys: &str) {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
    }

    fn resize(&self, rows: u16, columns: u16) {
        self.emulator.lock().unwrap().screen_mut().set_size(rows.try_into().unwrap(), columns.try_into().unwrap());
        let mut stty = Command::new("stty");
        stty.args(["rows", &rows.to_string(), "cols", &columns.to_string()]).stdin(self.terminal.try_clone().unwrap());
        assert!(stty.status().unwrap().success());
    }

    async fn exits_and_restores_the_terminal(mut self) {
        assert_eq!(eventually("its exit", async || self.child.try_wait().unwrap()).await.code(), Some(0));
        assert!(tcgetattr(&self.keyboard).unwrap().local_flags.contains(LocalFlags::ICANON | LocalFlags::ECHO));
        wait_until("the normal screen and the cursor", async || {
            let emulator = self.emulator.lock().unwrap();
            !emulator.screen().alternate_screen() && !emulator.screen().hide_cursor()
        })
        .await;
    }
}

impl Drop for Top {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[tokio::test]
async fn it_shows_a_peers_full_pool_at_any_size_and_ends_its_holder_after_a_confirmation() {
    let ports = [Port::reserve(), Port::reserve()];
    let mut fixture = Fixture::new(&format!("max_connections = 1\n{}", Riprap::among(&ports[0], &ports))).await;
    let asked = Riprap::start(&fixture.db, &Riprap::among(&ports[1], &ports)).await;
    let _holder = fixture.fill_pool("report\x1b[2J").await;
    let mut top = Top::start(asked.admin);
    let peer = fixture.riprap.admin.to_string();
    let all = ["A pool is full", "Pools", "1/1", &peer, "idle_in_transaction", "report", "WAITED", "Recent events"];
    top.shows(&all).await;

    top.resize(2, 10);
    top.shows(&["A pool is", "q quit"]).await;
    top.resize(30, 160);
    top.shows(&all).await;

    top.press("k");
    top.shows(&["End client", "y/n", "(report"]).await;
    top.press("y");
    assert_eq!(fixture.client.reply().await.value(), "1");
    // The pool is no longer a trouble, and only the peer has had a client.
    top.shows(&["Ended client", "client_killed", "no login has succeeded yet"]).await;
    top.press("q");
    top.exits_and_restores_the_terminal().await;
}

#[tokio::test]
async fn it_outlives_riprap_and_restores_the_terminal_however_it_is_ended() {
    let port = Port::reserve();
    let settings = format!("[admin]\nlisten = '{}'", port.address());
    let first = serverless(&settings).await;
    let [mut interrupted, terminated] = [(); 2].map(|()| Top::start(port.address()));
    for top in [&interrupted, &terminated] {
        top.shows(&["Postgres is down", "connection_failed"]).await;
    }
    drop(first);
    terminated.shows(&["No answer from riprap"]).await;
    interrupted.shows(&["No answer from riprap"]).await;
    kill(Pid::from_raw(terminated.child.id().try_into().unwrap()), Signal::SIGTERM).unwrap();
    terminated.exits_and_restores_the_terminal().await;

    let _second = Riprap::without_gateway(&format!("listen = '{}'", port.address())).await;
    interrupted.shows(&["Everything is up"]).await;
    interrupted.press("\x03");
    interrupted.exits_and_restores_the_terminal().await;
}

#[tokio::test]
async fn without_a_terminal_it_prints_the_view_once_as_plain_text() {
    let fixture = Fixture::new("").await;
    let _pinned = fixture.hostile_client().await;
    let printed = at(fixture.riprap.admin, &["top"]).exits(0).await;
    assert_has(&printed, &["Everything is up", "Pools", "Longest holders", "pinned", r"\u{1b}[2J", "Waiters: none"]);
    assert!(!printed.contains('\x1b'), "{printed}");
    assert_has(&at(Port::reserve().address(), &["top"]).exits(1).await, &["check that riprap runs there"]);
}
