//! Commands that are stopped halfway.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::process::Stdio;

use nix::sys::signal::Signal;

use super::{assert_in_order, copy, incident};
use crate::amqp::command::Dlq;
use crate::amqp::{cases, on_both_kinds};
use crate::harness::amqp::{Kind, Policy, Queue, unique};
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

cases!(a_kill_just_after_a_full_queue_has_dropped_a_message_loses_nothing:
    replay_into_an_empty_queue = ("replay", Kind::Classic, 0),
    replay_into_a_classic_backlog = ("replay", Kind::Classic, 3),
    replay_into_a_quorum_backlog = ("replay", Kind::Quorum, 3),
    import = ("import", Kind::Classic, 3));
async fn a_kill_just_after_a_full_queue_has_dropped_a_message_loses_nothing(
    (action, kind, backlog): (&str, Kind, u32),
) {
    let (full, folder) = (Queue::under(Policy::DropHead, kind).await, Folder::new());
    let other = Queue::named(full.login.clone(), &unique("other")).create(kind, []).await;
    let bodies = Vec::from_iter((0..=Policy::LENGTH).map(|number| format!("body-{number}")));
    let (waiting, new) = bodies.split_at(backlog as usize);
    full.put(waiting.to_vec()).await;
    let (queue, parked) = if action == "replay" { (&full, &other) } else { (&other, &full) };
    if action == "replay" {
        parked.put(new.to_vec()).await;
    }
    let input = String::from_iter(new.iter().map(|body| format!("{{\"version\":1,\"body\":\"{body}\"}}\n")));

    // The last message pushes the first one out. The test delivers what the command was sending when it was killed.
    let relay = Relay::to(queue.broker()).await;
    relay.go_silent_at(&bodies[Policy::LENGTH as usize]);
    let dlq = Dlq::new(action, &Queue::named(queue.login.at(&relay), &queue.name)).with(["--from", &parked.name]);
    let mut command = dlq.command();
    command.env("TMPDIR", folder.path()).stdin(File::open(folder.write("input", input)).unwrap());
    let mut process = command.stderr(Stdio::null()).spawn().unwrap();
    relay.wait_for_fault().await;
    process.kill().unwrap();
    process.wait().unwrap();
    drop(relay);
    full.put(new[full.ready().await as usize - waiting.len()..].to_vec()).await;

    let mut missing = BTreeSet::from_iter(bodies.iter().cloned());
    let files = fs::read_dir(folder.path()).unwrap().map(|entry| entry.unwrap().path());
    let backups = Vec::from_iter(files.filter(|path| !path.ends_with("input")));
    assert_eq!(backups.len(), usize::from(backlog > 0));
    for backup in backups {
        let mut import = Dlq::new("import", queue).with(["--from", &parked.name]).command();
        import.env("TMPDIR", folder.path()).stdin(File::open(&backup).unwrap());
        full.drain().await.iter().for_each(|message| _ = missing.remove(message.body()));
        let output = tokio::task::spawn_blocking(move || import.output()).await.unwrap().unwrap();
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success() && errors.contains(backup.to_str().unwrap()), "{errors}");
    }
    wait_until("every message", async || {
        [full.drain().await, other.drain().await].concat().iter().for_each(|it| _ = missing.remove(it.body()));
        missing.is_empty()
    })
    .await;
}

#[tokio::test]
async fn a_replay_leaves_no_backup_and_stops_if_it_cannot_write_one() {
    let (queue, folder) = (incident(Kind::Classic, 0..3).await, Folder::new());
    queue.put(["waiting"]).await;
    for (temporary, succeeds, length) in [(folder.path().join("missing"), false, 1), (folder.path().into(), true, 4)] {
        let mut replay = Dlq::new("replay", &queue).command();
        replay.env("TMPDIR", temporary);
        let output = tokio::task::spawn_blocking(move || replay.output()).await.unwrap().unwrap();
        let names_cause = String::from_utf8_lossy(&output.stderr).contains("TMPDIR");
        assert_eq!((output.status.success(), names_cause, queue.ready().await), (succeeds, !succeeds, length));
    }
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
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
