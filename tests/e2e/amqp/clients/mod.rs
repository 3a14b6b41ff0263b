//! Real clients at their default settings, and the recipes of `docs/frameworks.md`.
//!
//! Each declares `AMQP_QUEUE` of type `AMQP_QUEUE_TYPE` at `AMQP_URL`, publishes with confirms, and
//! consumes at prefetch 1. It requeues `poison`, rejects `invalid`, requeues `flaky` once and acks
//! `good`, printing `got BODY ATTEMPT` for each delivery. After eight it closes cleanly.

mod celery;
mod frameworks;
mod rust;

use std::path::{Path, PathBuf};
use std::process::Command;

use super::fixture::{Fixture, assert_parked_as};
use super::on_both_kinds;
use crate::harness::amqp::{Broker, Kind, Queue, unique};
use crate::harness::{run, within};

on_both_kinds!(lapin_retries_and_parks);
async fn lapin_retries_and_parks(kind: Kind) {
    let fixture = undeclared("").await;
    let output = within("lapin", rust::run(&fixture.login.url(), &fixture.queue.name, kind)).await;
    check(&fixture, &output.unwrap()).await;
}

on_both_kinds!(pika_retries_and_parks);
async fn pika_retries_and_parks(kind: Kind) {
    let fixture = undeclared("").await;
    let mut python = command(installed(".venv/bin/python"), &fixture, kind);
    check(&fixture, &run(python.arg(installed("python/pika_main.py"))).await).await;
}

on_both_kinds!(amqplib_retries_and_parks);
async fn amqplib_retries_and_parks(kind: Kind) {
    let fixture = undeclared("").await;
    installed("node/node_modules/amqplib");
    let mut node = command("node", &fixture, kind);
    check(&fixture, &run(node.arg(installed("node/amqp.js"))).await).await;
}

async fn check(fixture: &Fixture, output: &str) {
    assert_eq!(
        deliveries(output),
        ["flaky 1", "flaky 2", "good 1", "invalid 1", "poison 1", "poison 2", "poison 3", "poison 4"],
        "{output}"
    );
    let mut copies = fixture.queue.parked().take::<2>().await;
    copies.sort_by(|a, b| a.body.cmp(&b.body));
    assert_parked_as(&copies[0], "rejected", 1);
    assert_parked_as(&copies[1], "quick", 4);
    assert_eq!(fixture.queue.drain().await, []);
}

/// Sorted, since a retry and a new message may come in either order.
fn deliveries(output: &str) -> Vec<&str> {
    let mut seen: Vec<_> = output.lines().filter_map(|line| line.strip_prefix("got ")).collect();
    seen.sort_unstable();
    seen
}

async fn undeclared(settings: &str) -> Fixture {
    let queue = Queue::named(Broker::shared().await.login(), &unique("tasks"));
    Fixture::around(queue, settings).await
}

pub fn command(program: impl AsRef<Path>, fixture: &Fixture, kind: Kind) -> Command {
    let mut command = Command::new(program.as_ref());
    command
        .env("AMQP_URL", fixture.login.url())
        .env("AMQP_QUEUE", &fixture.queue.name)
        .env("AMQP_QUEUE_TYPE", kind.name());
    // pika warns that its blocking connection is deprecated.
    command.env("PYTHONWARNINGS", "ignore::DeprecationWarning");
    command
}

pub fn installed(path: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/drivers").join(path);
    assert!(path.exists(), "{path:?} is missing; run tests/drivers/install");
    path
}
