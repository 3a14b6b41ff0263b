//! Commands that are stopped halfway.

use std::collections::BTreeSet;
use std::process::Stdio;

use nix::sys::signal::Signal;

use super::{assert_in_order, copy, incident};
use crate::amqp::command::Dlq;
use crate::amqp::on_both_kinds;
use crate::harness::amqp::{Kind, Queue};
use crate::harness::{Folder, Process, Relay, eventually, wait_until};

/// The method with which a command gives a classic queue its messages back.
const CHANNEL_CLOSE: &str = "\0\x14\0\x28";

on_both_kinds!(killing_any_command_loses_nothing);
async fn killing_any_command_loses_nothing(kind: Kind) {
    let (queue, folder) = (Queue::new(kind).await, Folder::new());
    let parked = queue.parked().create(kind, []).await;
    parked.put((0..200).map(copy)).await;
    for (action, flag) in [("summary", "--json"), ("export", "--json"), ("purge", "--yes"), ("replay", "--has-room")] {
        // The network stalls while the command holds messages, so that the kill cannot come too late.
        let relay = Relay::to(queue.broker()).await;
        relay.go_silent_at(if kind == Kind::Classic && action != "replay" { CHANNEL_CLOSE } else { "m-153" });
        let filter = if action == "purge" { ["--id", "m-0"] } else { ["--reason", "patient"] };
        let command = Dlq::new(action, &Queue::named(queue.login.at(&relay), &queue.name)).with(filter).with([flag]);
        let process = Process::spawn(&mut command.command(), &folder.path().join("log"), Signal::SIGKILL);
        relay.wait_for_fault().await;
        drop((process, relay));
    }
    let mut missing = BTreeSet::from_iter((1..200).map(|number| number.to_string()));
    wait_until("every message", async || {
        [parked.drain().await, queue.drain().await].concat().iter().for_each(|it| _ = missing.remove(it.body()));
        missing.is_empty()
    })
    .await;
}

on_both_kinds!(ctrl_c_leaves_the_rest_in_order);
async fn ctrl_c_leaves_the_rest_in_order(kind: Kind) {
    let (queue, folder) = (incident(kind, 0..200).await, Folder::new());
    let replay = Dlq::new("replay", &queue).with(["--routing-key", "odd", "--rate", "2", "--has-room"]);
    let mut process = Process::spawn(&mut replay.command(), &folder.path().join("log"), Signal::SIGKILL);
    wait_until("the first message", async || queue.ready().await > 0).await;
    process.signal(Signal::SIGINT);
    assert_eq!(process.exit().await.code(), Some(1));
    let replayed = queue.ready().await;
    assert_in_order(&queue.parked(), (0..200).filter(|it| it % 2 == 0 || *it > 2 * replayed)).await;
}

on_both_kinds!(a_reader_that_leaves_early_leaves_the_queue_in_order);
async fn a_reader_that_leaves_early_leaves_the_queue_in_order(kind: Kind) {
    let queue = incident(kind, 0..300).await;
    let mut child = Dlq::new("export", &queue).command().stdout(Stdio::piped()).spawn().unwrap();
    drop(child.stdout.take());
    assert!(eventually("the export to end", async || child.try_wait().unwrap()).await.success());
    assert_in_order(&queue.parked(), 0..300).await;
}
