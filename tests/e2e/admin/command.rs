//! Runs one of the commands that talk to a riprap.

use std::fs;
use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;

use nix::sys::signal::Signal;

use crate::harness::{Folder, Process, wait_until};

pub struct Running {
    pub process: Process,
    folder: Folder,
}

pub fn start(args: &[&str], environment: &[(&str, &str)]) -> Running {
    spawn(Command::new(env!("CARGO_BIN_EXE_riprap")).args(args).env_clear().envs(environment.iter().copied()))
}

/// Runs a line as if it were pasted into a shell that has riprap on its path.
pub fn shell(line: &str) -> Running {
    let folder = Path::new(env!("CARGO_BIN_EXE_riprap")).parent().unwrap();
    spawn(Command::new("/bin/sh").args(["-c", line]).env_clear().env("PATH", folder))
}

fn spawn(command: &mut Command) -> Running {
    let folder = Folder::new();
    Running { process: Process::spawn(command, &folder.path().join("output"), Signal::SIGKILL), folder }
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
