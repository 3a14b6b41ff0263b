//! How clients reach riprap: Unix sockets, load balancers, upgrades and systemd.

mod activation;
mod application_name;
mod proxy;
mod takeover;
mod unix;

use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::signal::Signal;

use crate::harness::{Folder, Login, Process, pg_program};

fn socket_in(folder: &Path, port: u16) -> PathBuf {
    folder.join(format!(".s.PGSQL.{port}"))
}

/// One of libpq's programs, set to log in as `login` at `host`.
fn libpq(program: &str, login: &Login, host: impl AsRef<Path>) -> Command {
    let mut command = Command::new(pg_program(program));
    command.env("PGHOST", host.as_ref()).env("PGPORT", login.address.port().to_string());
    command.envs([("PGUSER", &login.user), ("PGPASSWORD", &login.password), ("PGDATABASE", &login.database)]);
    command
}

/// The exit code and the output of a program.
async fn outcome(command: &mut Command) -> (i32, String) {
    let folder = Folder::new();
    let log = folder.path().join("log");
    let status = Process::spawn(command, &log, Signal::SIGKILL).exit().await;
    (status.code().unwrap(), std::fs::read_to_string(log).unwrap())
}

/// What `riprap run` prints with these settings, with which it must fail to start.
async fn failure(flags: &[&str], settings: &str) -> String {
    let folder = Folder::new();
    let mut command = Command::new(env!("CARGO_BIN_EXE_riprap"));
    let (code, output) =
        outcome(command.arg("run").args(flags).arg("--config").arg(folder.write("p.toml", settings))).await;
    assert_ne!(code, 0, "{output}");
    output
}

#[track_caller]
fn assert_says(text: &str, words: &str) {
    assert!(text.contains(words), "expected {words:?} in: {text}");
}
