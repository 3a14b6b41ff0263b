//! What each answer of the endpoint means.

use std::time::Duration;

use serde_json::json;

use super::{Forward, NEVER_OPENS, Settings, attempts, with_dependency};
use crate::amqp::cases;
use crate::amqp::command::Dlq;
use crate::amqp::fixture::assert_parked_as;
use crate::harness::amqp::{Kind, Queue};
use crate::harness::{Folder, Port, Service};

#[tokio::test]
async fn any_2xx_is_done() {
    let mut forward = Forward::new(Settings::default()).await;
    for status in [200, 201, 202, 204, 299] {
        forward.queue.put(["good"]).await;
        assert_eq!(forward.service.take(status).await.attempt(), 1);
    }
    forward.assert_none_parked().await;
}

cases!(a_lasting_failure_is_parked_after_its_tier:
    transient = (&[408, 429, 502, 503, 504], "patient", 13),
    other_5xx = (&[500, 501, 505, 599], "quick", 4),
    other_3xx_and_4xx = (&[301, 304, 307, 400, 403, 404, 409, 422], "rejected", 1));
async fn a_lasting_failure_is_parked_after_its_tier((statuses, reason, posts): (&[u16], &str, i64)) {
    let mut forward = Forward::new(with_dependency(NEVER_OPENS)).await;
    for &status in statuses {
        forward.queue.put([status.to_string()]).await;
        for attempt in 1..=posts {
            let mut post = forward.service.post().await;
            assert_eq!((post.body(), post.attempt()), (status.to_string().as_str(), attempt));
            post.answer_with(status, &[("location", "/elsewhere")], "");
        }
        let [copy] = forward.queue.parked().take().await;
        assert_parked_as(&copy, reason, posts);
        assert_eq!(copy.number("x-riprap-http-status"), Some(status.into()));
        let cause = if posts == 1 { "rejected" } else { "out of attempts" };
        assert!(copy.text("x-riprap-cause").unwrap().starts_with(&format!("{cause} (HTTP {status} ")), "{copy:?}");
        assert_eq!(copy.text("x-riprap-consumer").unwrap(), format!("forward to {}", forward.service.url("")));
        forward.queue.put(["good"]).await;
        forward.service.take(200).await;
    }
    forward.assert_none_parked().await;
    assert_eq!(forward.riprap.events("message_parked").len(), statuses.len());
}

#[tokio::test]
async fn a_parked_copy_has_the_start_of_the_response_until_it_is_replayed() {
    let mut forward = Forward::new(Settings::default()).await;
    forward.queue.put(["invalid"]).await;
    forward.service.post().await.answer_with(422, &[], &format!("no such\r\ncustomer{}", "!".repeat(200_000)));
    forward.queue.parked().wait_for(1).await;
    forward.stop().await;
    let peeked = Dlq::new("peek", &forward.queue).json().await;
    assert_eq!(peeked[0]["http_status"], 422);
    assert_eq!(peeked[0]["http_body"], format!("{:!<512}", "no such  customer"));
    Dlq::new("replay", &forward.queue).json().await;
    let [replayed] = forward.queue.take().await;
    assert_eq!(["x-riprap-http-status", "x-riprap-http-body"].map(|name| replayed.header(name)), [None, None]);
}

cases!(a_bad_deploy_parks_only_a_few_and_forwarding_resumes_by_itself: missing = 404, forbidden = 403, broken = 500);
async fn a_bad_deploy_parks_only_a_few_and_forwarding_resumes_by_itself(status: u16) {
    let mut forward = Forward::new(with_dependency("")).await;
    forward.queue.put((0..30).map(|number| number.to_string())).await;
    forward.service.take_many(30, status).await;
    forward.wait_for_status(json!({"state": "paused"})).await;
    assert!(forward.riprap.wait_for_event("error").await["detail"].as_str().unwrap().contains(&status.to_string()));
    let parked = if status == 500 { 0 } else { 4 };
    forward.service.take_many(30 - parked, 200).await;
    forward.wait_for_status(json!({"state": "forwarding", "parked": parked, "held": 0})).await;
    forward.assert_all_settled().await;
}

#[tokio::test]
async fn a_timeout_is_transient() {
    let settings = Settings { amqp: "patient.retries = 0", ..with_dependency("timeout = '2s'") };
    let mut forward = Forward::new(settings).await;
    forward.queue.put(["slow"]).await;
    let _unanswered = forward.service.post().await;
    assert_parked_as(&forward.only_parked().await, "patient", 1);
}

#[tokio::test]
async fn a_connection_that_closes_with_no_answer_is_transient() {
    let mut forward = Forward::new(Settings::default()).await;
    forward.queue.put(["fatal"]).await;
    for _ in 0..13 {
        forward.service.post().await;
    }
    assert_parked_as(&forward.only_parked().await, "patient", 13);
}

#[tokio::test]
async fn no_connection_is_transient() {
    let (mut service, closed) = (Service::new().await, Port::reserve());
    service.address = closed.address();
    let mut forward = Forward::between(Queue::new(Kind::Quorum).await, service, Settings::default()).await;
    forward.queue.put(["unlucky"]).await;
    assert_parked_as(&forward.only_parked().await, "patient", 13);
    assert!(!forward.riprap.log().contains("hush"));
}

#[tokio::test]
async fn a_2xx_that_holds_transient_body_is_transient() {
    let mut forward = Forward::new(with_dependency(&format!("{NEVER_OPENS}\ntransient_body = 'Error'"))).await;
    forward.queue.put(["unlucky"]).await;
    for _ in 0..12 {
        forward.service.post().await.answer_with(200, &[], "<p>Error: try later</p>");
    }
    forward.service.post().await.answer_with(200, &[], "<p>no error</p>");
    forward.assert_none_parked().await;
}

cases!(retry_after_is_honoured_up_to_the_longest_pause: within = ("1", "1h"), beyond = ("3600", "1s"));
async fn retry_after_is_honoured_up_to_the_longest_pause((asked, longest): (&str, &str)) {
    let amqp = &format!("patient = {{ first_pause = '10ms', max_pause = '{longest}' }}");
    let mut forward = Forward::new(Settings { amqp, ..Settings::default() }).await;
    forward.queue.put(["early"]).await;
    let mut first = forward.service.post().await;
    first.answer_with(429, &[("retry-after", asked)], "");
    assert!(forward.service.take(200).await.at - first.at >= Duration::from_secs(1));
    forward.assert_none_parked().await;
}

#[tokio::test]
async fn a_401_spends_no_attempt_and_stops_forwarding_until_the_token_changes() {
    let folder = Folder::new();
    let dependency = format!("bearer_token_file = {:?}", folder.write("token", "stale\n"));
    let amqp = "patient.retries = 0\nquick.retries = 0";
    let mut forward = Forward::new(Settings { amqp, forward: "concurrency = 1", dependency: Some(&dependency) }).await;
    forward.queue.put(["first", "second"]).await;
    assert_eq!(forward.service.take(401).await.header("authorization"), Some("Bearer stale"));
    assert!(forward.riprap.wait_for_event("error").await["detail"].as_str().unwrap().contains("401"));
    forward.wait_for_status(json!({"state": "unauthorized", "held": 2})).await;
    // riprap reads the token's file again every 250 ms.
    forward.assert_in_flight(0, Duration::from_millis(500)).await;

    folder.write("token", "fresh\n");
    let posts = forward.service.take_many(2, 200).await;
    assert!(posts.iter().all(|post| post.header("authorization") == Some("Bearer fresh")));
    assert_eq!(attempts(&posts), [1, 1]);
    forward.assert_none_parked().await;
    assert!(!forward.riprap.log().contains("stale"));
}

#[tokio::test]
async fn a_refusal_says_nothing_of_the_endpoints_health() {
    let mut forward = Forward::new(with_dependency("window = 1\nmin_results = 1")).await;
    forward.queue.put(["invalid"; 12]).await;
    forward.service.take_many(12, 422).await;
    forward.queue.parked().wait_for(12).await;
    assert!(forward.riprap.events("connection_failed").is_empty());
}
