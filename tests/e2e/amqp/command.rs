//! Runs `riprap dlq`, as a script or a person would.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command};

use nix::pty::{Winsize, openpty};
use serde_json::Value;

use super::fixture::Fixture;
use crate::harness::amqp::{Message, Queue, Settlement};
use crate::harness::{Folder, eventually};

/// Has a consumer behind riprap reject each of `messages`, and waits until they are parked.
pub async fn park<const N: usize>(fixture: &Fixture, messages: [impl Into<Message>; N]) {
    fixture.queue.put(messages).await;
    let mut client = fixture.consumer(1).await;
    client.take_many(N, Settlement::Reject).await;
    fixture.queue.parked().wait_for(N as u32).await;
    client.close().await;
}

pub struct Dlq {
    arguments: Vec<String>,
    url: String,
    url_in_environment: bool,
    input: Vec<u8>,
}

#[derive(Debug)]
pub struct Outcome {
    pub code: i32,
    pub output: String,
    pub errors: String,
}

impl Dlq {
    pub fn new(action: &str, queue: &Queue) -> Self {
        Self {
            arguments: vec![action.into(), queue.name.clone()],
            url: queue.login.url(),
            url_in_environment: false,
            input: Vec::new(),
        }
    }

    pub fn with<const N: usize>(mut self, arguments: [&str; N]) -> Self {
        self.arguments.extend(arguments.map(String::from));
        self
    }

    pub fn with_url_in_environment(self) -> Self {
        Self { url_in_environment: true, ..self }
    }

    pub fn with_input(self, input: impl Into<Vec<u8>>) -> Self {
        Self { input: input.into(), ..self }
    }

    pub fn command(&self) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_riprap"));
        command.env_clear().arg("dlq").args(&self.arguments);
        if self.url_in_environment {
            command.env("RIPRAP_DLQ_URL", &self.url);
        } else {
            command.args(["--url", &self.url]);
        }
        command
    }

    pub async fn run(&self) -> Outcome {
        outcome(&mut self.command(), &self.input).await
    }

    /// The standard output of a run that must succeed.
    pub async fn output(&self) -> String {
        success(&mut self.command(), &self.input).await
    }

    pub async fn json(&self) -> Value {
        let output = success(self.command().arg("--json"), &self.input).await;
        serde_json::from_str(&output).unwrap_or_else(|error| panic!("{error}: {output}"))
    }

    /// What appears on the screen of a person who types `keys`.
    pub async fn on_a_terminal(&self, keys: &str) -> String {
        let size = Winsize { ws_row: 24, ws_col: 120, ws_xpixel: 0, ws_ypixel: 0 };
        let terminal = openpty(&size, None).unwrap();
        let end = || terminal.slave.try_clone().unwrap();
        let mut person = File::from(terminal.master);
        person.write_all(keys.as_bytes()).unwrap();
        let child = self.command().env("TERM", "xterm").stdin(end()).stdout(end()).stderr(end()).spawn();
        exit_code(child.unwrap()).await;

        // Other tests' children may have inherited the terminal, so its end is marked, not awaited.
        File::from(terminal.slave).write_all(b"\0").unwrap();
        let mut screen = Vec::new();
        BufReader::new(person).read_until(0, &mut screen).unwrap();
        String::from_utf8(screen).unwrap()
    }
}

pub async fn success(command: &mut Command, input: &[u8]) -> String {
    let outcome = outcome(command, input).await;
    assert_eq!(outcome.code, 0, "{outcome:?}");
    outcome.output
}

async fn outcome(command: &mut Command, input: &[u8]) -> Outcome {
    let folder = Folder::new();
    let [output, errors] = ["output", "errors"].map(|name| folder.path().join(name));
    let file = |path| File::create(path).unwrap();
    let input = File::open(folder.write("input", input)).unwrap();
    let child = command.stdin(input).stdout(file(&output)).stderr(file(&errors)).spawn();
    Outcome {
        code: exit_code(child.unwrap()).await,
        output: fs::read_to_string(output).unwrap(),
        errors: fs::read_to_string(errors).unwrap(),
    }
}

async fn exit_code(child: Child) -> i32 {
    let mut child = KilledOnDrop(child);
    let status = eventually("riprap dlq to end", async || child.0.try_wait().unwrap()).await;
    status.code().unwrap()
}

struct KilledOnDrop(Child);

impl Drop for KilledOnDrop {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
