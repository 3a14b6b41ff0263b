//! `riprap dlq`: counting, peeking and purging, and how it takes its URL.

use serde_json::json;

use crate::amqp::command::{Dlq, park};
use crate::amqp::fixture::Fixture;
use crate::harness::Port;
use crate::harness::amqp::{Broker, Kind, Login, Message, OTHER_HOST, Queue, text, unique};

#[tokio::test]
async fn count_gives_the_number_parked() {
    let fixture = Fixture::new("").await;
    let count = Dlq::new("count", &fixture.queue);
    assert_eq!(count.json().await, json!({"count": 0}));
    park(&fixture, ["one", "two", "three"]).await;
    assert_eq!(count.json().await, json!({"count": 3}));
    assert!(count.output().await.split_whitespace().any(|word| word == "3"));
}

#[tokio::test]
async fn peek_shows_messages_and_leaves_them_in_order() {
    let fixture = Fixture::new("").await;
    park(&fixture, ["first body", "second body"]).await;
    let peek = Dlq::new("peek", &fixture.queue);
    for shown in [peek.output().await, peek.json().await.to_string()] {
        for part in ["first body", "second body", "rejected"] {
            assert!(shown.contains(part), "{shown}");
        }
    }
    let copies = fixture.queue.parked().take::<2>().await;
    assert_eq!(copies.each_ref().map(Message::body), ["first body", "second body"]);
}

#[tokio::test]
async fn peek_keeps_a_messages_bytes_from_commanding_the_terminal() {
    let fixture = Fixture::new("").await;
    let message = Message::bare(*b"\x1B[2J\xFF").with_header("title", text("\x1B]0;owned\x07"));
    park(&fixture, [message]).await;
    let peek = Dlq::new("peek", &fixture.queue);
    assert!(!peek.output().await.contains(['\x1B', '\x07']));
    peek.json().await;
}

#[tokio::test]
async fn purge_asks_first() {
    let fixture = Fixture::new("").await;
    park(&fixture, ["one", "two"]).await;
    fixture.queue.put(["live"]).await;
    let (purge, parked) = (Dlq::new("purge", &fixture.queue), fixture.queue.parked());

    let unattended = purge.run().await;
    assert!(unattended.code != 0 && unattended.errors.contains("--yes"), "{unattended:?}");
    let screen = purge.on_a_terminal("n\n").await;
    assert!(screen.contains(&parked.name), "{screen}");
    assert_eq!(parked.ready().await, 2);
    purge.on_a_terminal("y\n").await;
    assert_eq!(parked.ready().await, 0);

    parked.put(["three"]).await;
    purge.with(["--yes"]).output().await;
    assert_eq!(parked.ready().await, 0);
    fixture.queue.assert_holds(["live"]).await;
}

#[tokio::test]
async fn the_url_can_come_from_the_environment_and_name_a_virtual_host() {
    let login = Login { virtual_host: OTHER_HOST.into(), ..Broker::shared().await.login() };
    let queue = Queue::named(login, &unique("orders"));
    queue.parked().create(Kind::Classic, []).await.put(["one"]).await;
    let count = Dlq::new("count", &queue).with_url_in_environment();
    assert_eq!(count.json().await, json!({"count": 1}));
}

#[tokio::test]
async fn a_failure_names_its_cause_and_never_the_password() {
    let (login, closed) = (Broker::shared().await.login(), Port::reserve());
    let cases = [
        (Login { password: "secret-but-wrong".into(), ..login.clone() }, "ACCESS_REFUSED".to_owned()),
        (Login { virtual_host: "missing".into(), ..login.clone() }, "missing".to_owned()),
        (login.at(closed.address()), closed.address().to_string()),
    ];
    for (login, cause) in cases {
        let outcome = Dlq::new("count", &Queue::named(login, "orders")).run().await;
        assert_eq!(outcome.code, 1, "{outcome:?}");
        assert!(outcome.errors.contains(&cause) && !outcome.errors.contains("secret-"), "{outcome:?}");
    }
}
