//! FastStream, Dramatiq and NestJS, set up as `docs/frameworks.md` says.
//!
//! Each program sends itself `poison`, `flaky` and `good`. Its handler fails `poison` always and `flaky` once, and
//! prints `got BODY` for each run.

use std::fs;
use std::process::Command;
use std::time::Duration;

use nix::sys::signal::Signal;
use serde_json::json;
use tokio::time::sleep;

use super::{command, deliveries, installed, undeclared};
use crate::amqp::command::Dlq;
use crate::amqp::fixture::Fixture;
use crate::amqp::on_both_kinds;
use crate::harness::amqp::{Kind, Queue};
use crate::harness::{Folder, PROGRAM_TIMEOUT, Process, wait_until, within_limit};

const DOCS: &str = include_str!("../../../../docs/frameworks.md");
const DRAMATIQ_RULES: &str =
    "[[amqp.queues]]\nmatch = \"*.DQ\"\nretry = false\n\n[[amqp.queues]]\nmatch = \"tasks*\"\non_reject = \"retry\"\n";

#[test]
fn the_docs_show_the_code_that_is_tested() {
    for program in ["python/faststream_main.py", "python/dramatiq_main.py", "node/nest.js"] {
        let source = fs::read_to_string(installed(program)).unwrap();
        let (_, rest) = source.split_once("The recipe.\n").unwrap();
        let recipe = Vec::from_iter(rest.lines().take_while(|line| !line.ends_with("The test."))).join("\n");
        assert!(DOCS.contains(recipe.trim()), "{program}");
    }
    assert!(DOCS.contains(DRAMATIQ_RULES));
}

on_both_kinds!(faststream);
async fn faststream(kind: Kind) {
    let fixture = undeclared("").await;
    let mut python = command(installed(".venv/bin/python"), &fixture, kind);
    check(&fixture, python.arg(installed("python/faststream_main.py")), &fixture.queue.parked()).await;
}

/// It declares only classic queues, each with a dead-letter queue of its own.
#[tokio::test]
async fn dramatiq() {
    let fixture = undeclared(DRAMATIQ_RULES).await;
    let mut python = command(installed(".venv/bin/python"), &fixture, Kind::Classic);
    check(&fixture, python.arg(installed("python/dramatiq_main.py")), &fixture.queue.suffixed(".XQ")).await;
}

on_both_kinds!(nestjs);
async fn nestjs(kind: Kind) {
    let fixture = undeclared("").await;
    installed("node/node_modules/@nestjs/microservices");
    check(&fixture, command("node", &fixture, kind).arg(installed("node/nest.js")), &fixture.queue.parked()).await;
}

async fn check(fixture: &Fixture, program: &mut Command, dead_letters: &Queue) {
    let folder = Folder::new();
    let log = folder.path().join("log");
    let output = || fs::read_to_string(&log).unwrap();
    let mut worker = Process::spawn(program, &log, Signal::SIGKILL);
    let start = async {
        while worker.status().is_none() && deliveries(&output()).is_empty() {
            sleep(Duration::from_millis(50)).await;
        }
    };
    within_limit(PROGRAM_TIMEOUT, "the program to start", start).await;
    let mut wait_for_runs = async |poison| {
        let expected = [vec!["flaky", "flaky", "good"], vec!["poison"; poison]].concat();
        wait_until("the handler to run", async || {
            assert_eq!(worker.status(), None, "{}", output());
            deliveries(&output()).len() >= expected.len()
        })
        .await;
        dead_letters.wait_for(1).await;
        assert_eq!(deliveries(&output()), expected, "{}", output());
    };
    wait_for_runs(4).await;
    let replay = Dlq::new("replay", &fixture.queue).with(["--from", &dead_letters.name]);
    assert_eq!(replay.json().await, json!({"replayed": 1}));
    wait_for_runs(8).await;
    fixture.riprap.wait_for_metric("riprap_amqp_waiting_messages", &[], 0.0).await;
    drop(worker);
    fixture.queue.wait_for_consumers(0).await;
    assert_eq!(fixture.queue.drain().await, []);
}
