//! Choosing among parked messages, and leaving the others as they were.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::{assert_in_order, copy, incident};
use crate::amqp::command::Dlq;
use crate::amqp::on_both_kinds;
use crate::harness::amqp::{Broker, Kind, Message, Property, Queue, Settlement, text, unique};

async fn peeked<const N: usize>(queue: &Queue, filter: [&str; N]) -> Vec<u32> {
    let shown = Dlq::new("peek", queue).with(filter).json().await;
    shown.as_array().unwrap().iter().map(|it| it["body"].as_str().unwrap().parse().unwrap()).collect()
}

on_both_kinds!(each_filter_selects_and_looking_leaves_the_order);
async fn each_filter_selects_and_looking_leaves_the_order(kind: Kind) {
    let queue = incident(kind, 0..12).await;
    assert_eq!(peeked(&queue, ["--reason", "patient"]).await, [0, 3, 6, 9]);
    assert_eq!(peeked(&queue, ["--cause", "57P03", "--routing-key", "odd"]).await, [3, 9]);
    assert_eq!(peeked(&queue, ["--header", "shard=1", "--header", "x-riprap-reason=quick"]).await, [1, 11]);
    assert_eq!(peeked(&queue, ["--id", "m-1", "--id", "m-7"]).await, [1, 7]);
    let span = ["--since", "2023-11-14T22:13:24Z", "--until", "2023-11-14T23:13:26+01:00"];
    assert_eq!(peeked(&queue, span).await, [4, 5, 6]);
    assert_eq!(peeked(&queue, ["--until", "1h", "--routing-key", "odd", "--limit", "2"]).await, [1, 3]);
    assert_eq!(peeked(&queue, ["--since", "1h"]).await, [0; 0]);
    assert_in_order(&queue.parked(), 0..12).await;
}

on_both_kinds!(a_summary_counts_each_group_with_its_times);
async fn a_summary_counts_each_group_with_its_times(kind: Kind) {
    let queue = incident(kind, 0..7).await;
    queue.parked().put(["7"]).await;
    let at = |second: u32| format!("2023-11-14T22:13:{}Z", 20 + second);
    let summary = Dlq::new("summary", &queue).json().await;
    assert_eq!([&summary["count"], &summary["oldest"], &summary["newest"]], [&json!(8), &json!(at(0)), &json!(at(6))]);
    assert_eq!(summary["reasons"][0], json!({"reason": "quick", "count": 4, "oldest": at(1), "newest": at(5)}));
    let counts = |name: &str, key: &str| -> Value {
        summary[name].as_array().unwrap().iter().map(|it| json!([it[key], it["count"]])).collect()
    };
    assert_eq!(counts("causes", "cause"), json!([["a bug", 4], ["SQLSTATE 57P03", 3], ["(none)", 1]]));
    assert_eq!(counts("routing_keys", "routing_key"), json!([["even", 4], ["odd", 3], ["(none)", 1]]));
    let shown = Dlq::new("summary", &queue).with(["--routing-key", "odd"]).output().await;
    assert!(shown.starts_with("3 messages") && shown.contains("1      SQLSTATE 57P03"), "{shown}");
    assert_in_order(&queue.parked(), 0..8).await;
}

on_both_kinds!(replay_and_purge_take_what_matches_and_a_dry_run_takes_nothing);
async fn replay_and_purge_take_what_matches_and_a_dry_run_takes_nothing(kind: Kind) {
    let queue = incident(kind, 0..300).await;
    let replay = || Dlq::new("replay", &queue).with(["--reason", "patient", "--limit", "60"]);
    let purge = || Dlq::new("purge", &queue).with(["--header", "shard=4"]);
    assert_eq!(replay().with(["--dry-run"]).json().await, json!({"would_replay": 60}));
    assert_eq!(purge().with(["--dry-run"]).json().await, json!({"would_purge": 60}));
    assert_eq!(Dlq::new("purge", &queue).with(["--dry-run", "--yes"]).json().await, json!({"would_purge": 300}));
    assert_eq!((queue.ready().await, queue.parked().ready().await), (0, 300));

    assert_eq!(replay().json().await, json!({"replayed": 60}));
    assert!(purge().on_a_terminal("y\n").await.contains("Delete 48 messages"));
    assert_in_order(&queue, (0..180).step_by(3)).await;
    assert_in_order(&queue.parked(), (0..300).filter(|it| (it % 3 != 0 || *it >= 180) && it % 5 != 4)).await;
}

#[tokio::test]
async fn a_long_classic_queue_keeps_its_order_when_read_through_riprap() {
    let queue = incident(Kind::Classic, 0..1700).await;
    let riprap = crate::amqp::fixture::riprap(queue.broker(), "").await;
    let purge = Dlq::new("purge", &Queue::named(queue.login.via(&riprap), &queue.name));
    assert_eq!(purge.with(["--reason", "patient", "--yes"]).json().await, json!({"purged": 567}));
    assert_in_order(&queue.parked(), (0..1700).filter(|it| it % 3 != 0)).await;
}

on_both_kinds!(commands_that_run_at_once_each_see_every_message);
async fn commands_that_run_at_once_each_see_every_message(kind: Kind) {
    let queue = incident(kind, 0..300).await;
    let export = Dlq::new("export", &queue);
    let (first, second, shown) = tokio::join!(export.output(), export.output(), peeked(&queue, ["--limit", "2"]));
    assert!(first == second && first.lines().count() == 300 && shown == [0, 1]);
    assert_in_order(&queue.parked(), 0..300).await;
}

#[tokio::test]
async fn looking_does_not_delete_an_auto_delete_queue() {
    let queue = Queue::new(Kind::Classic).await;
    let mut parked = queue.parked();
    parked.declaration.auto_delete = true;
    parked.create(Kind::Classic, []).await.put((0..20).map(copy)).await;
    assert_eq!(Dlq::new("summary", &queue).json().await["count"], 20);
    assert_in_order(&queue.parked(), 0..20).await;
}

#[tokio::test]
async fn messages_with_a_priority_are_each_read_once() {
    let queue = incident(Kind::Quorum, 0..0).await;
    queue.parked().put((0..300).map(|number| copy(number).with(Property::Priority, [(number % 10) as u8]))).await;
    for _ in 0..2 {
        let mut shown = peeked(&queue, ["--limit", "999"]).await;
        shown.sort_unstable();
        assert_eq!(shown, Vec::from_iter(0..300));
    }
    assert_eq!(queue.parked().ready().await, 300);
}

#[tokio::test]
async fn large_messages_after_small_ones_keep_their_place() {
    let queue = incident(Kind::Quorum, 0..130).await;
    let large = (130..134).map(|number: u32| Message::persistent("0".repeat(3_000_000) + &number.to_string()));
    queue.parked().put(large.chain((134..140).map(copy))).await;
    assert_eq!(peeked(&queue, ["--id", "m-135"]).await, [135]);
    assert_in_order(&queue.parked(), 0..140).await;
}

#[tokio::test]
async fn a_message_without_an_id_is_given_one_that_selects_it() {
    let queue = incident(Kind::Quorum, 0..0).await;
    queue.parked().put(["0", "1", "2"]).await;
    let shown = Dlq::new("peek", &queue).json().await;
    let purge = Dlq::new("purge", &queue).with(["--yes", "--id", shown[1]["id"].as_str().unwrap()]);
    assert_eq!(purge.json().await, json!({"purged": 1}));
    assert_in_order(&queue.parked(), [0, 2]).await;
}

#[tokio::test]
async fn the_brokers_own_dead_letters_are_filtered_by_x_death() {
    let dead = Queue::new(Kind::Classic).await;
    let arguments = [("x-dead-letter-exchange", text("")), ("x-dead-letter-routing-key", text(&dead.name))];
    let queue = Queue::with(Kind::Classic, arguments).await;
    queue.put(["7"]).await;
    let mut client = queue.login.client().await;
    client.consume(&queue.name).await;
    client.take(Settlement::Reject).await;
    dead.wait_for(1).await;
    let filter = ["--from", &dead.name, "--reason", "rejected", "--routing-key", &queue.name, "--since", "1h"];
    assert_eq!(peeked(&queue, filter).await, [7]);
}

#[tokio::test]
async fn a_rate_slows_a_replay_and_a_terminal_shows_a_bar() {
    let (queue, began) = (incident(Kind::Classic, 0..6).await, Instant::now());
    let screen = Dlq::new("replay", &queue).with(["--rate", "5", "--has-room"]).on_a_terminal("").await;
    // A slow machine only makes it longer.
    assert!(began.elapsed() >= Duration::from_secs(1));
    assert!(screen.contains("#-") && screen.contains("#] 6/6"), "{screen:?}");
    assert_in_order(&queue, 0..6).await;
}

#[tokio::test]
async fn a_queue_that_does_not_exist_is_an_error() {
    let missing = Queue::named(Broker::shared().await.login(), &unique("typo"));
    for action in ["count", "summary", "peek", "replay", "purge", "export", "import"] {
        let outcome = Dlq::new(action, &missing).with(["--json"]).run().await;
        assert!(outcome.code == 1 && outcome.output.is_empty() && outcome.errors.contains("not exist"), "{outcome:?}");
    }
    assert!(!missing.parked().exists().await);
    let by_its_own_name = Dlq::new("count", &incident(Kind::Classic, 0..1).await.parked()).run().await;
    assert!(by_its_own_name.code == 1 && by_its_own_name.errors.contains("original"), "{by_its_own_name:?}");
}
