//! Runs one of the commands that talk to a riprap.

use std::fs;
use std::net::SocketAddr;
use std::process::Command;

use nix::sys::signal::Signal;

use crate::harness::{Folder, Process, wait_until};

pub struct Running {
    pub process: Process,
    folder: Folder,
}

pub fn start(args: &[&str], environment: &[(&str, &str)]) -> Running {
    let folder = Folder::new();
    let mut command = Command::new(env!("CARGO_BIN_EXE_riprap"));
    command.args(args).env_clear().envs(environment.iter().copied());
    Running { process: Process::spawn(&mut command, &folder.path().join("output"), Signal::SIGKILL), folder }
}

/// `riprap ARGS --admin http://ADMIN`
pub fn at(admin: SocketAddr, args: &[&str]) -> Running {
    start(&[args, &["--admin", &format!("http://{admin}")]].concat(), &[])
}

impl Running {
    pub async fn wait_for(&self, text: &str) {
        wait_until(text, async || self.output().contains(text)).await;
    }

    /// All that it printed.
    pub async fn exits(mut self, code: i32) -> String {
        assert_eq!(self.process.exit().await.code(), Some(code), "{}", self.output());
        self.output()
    }

    fn output(&self) -> String {
        fs::read_to_string(self.folder.path().join("output")).unwrap()
    }
}
