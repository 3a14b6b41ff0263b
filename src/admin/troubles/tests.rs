use super::*;
use crate::health::Problems;

fn with_pool(active: u64) -> Value {
    let pool = json!({ "user": "app", "database": "shop", "active": active, "max_connections": 2 });
    json!({ "postgres": { "clusters": [{ "condition": "up", "breaker": "closed", "pools": [pool] }] } })
}

/// The headline `seconds` after `problems` happened.
fn headline_after(status: &Value, problems: &[Problem], seconds: u64) -> Value {
    let (all, start) = (Problems::default(), Instant::now());
    problems.iter().for_each(|problem| all.note(problem.clone(), "", start));
    let now = start + Duration::from_secs(seconds);
    let [(_, headline), ..] = verdict(Facts { status, problems: &all.list(now), now }.troubles());
    headline
}

fn signal(reason: &'static str) -> Problem {
    Problem::Signal { reason, pool: Some(["app".into(), "shop".into()]) }
}

#[test]
fn timeouts_are_a_trouble_for_a_moment_and_for_longer_while_their_pool_is_full() {
    let after = |active, seconds| headline_after(&with_pool(active), &[signal("pool_timeout")], seconds);
    assert_eq!(after(2, 60), "A pool is full, and clients time out");
    assert_eq!(after(1, 5), "Clients have timed out waiting for a pool");
    assert_eq!(after(1, 60), "Everything is up");
    assert_eq!(headline_after(&with_pool(2), &[], 0), "Everything is up");
}

#[test]
fn every_signal_is_a_trouble_except_those_of_an_applications_normal_work() {
    let normal = ["deadlock_detected", "serialization_failure", "shutdown"];
    let reasons = "pool_timeout unavailable query_timeout transaction_lost outcome_unknown session_lost pin_limit \
                   insufficient_resources disk_full out_of_memory too_many_connections configuration_limit_exceeded \
                   lock_not_available";
    for reason in reasons.split(' ').chain(normal) {
        let is_fine = headline_after(&with_pool(0), &[signal(reason)], 1) == "Everything is up";
        assert_eq!(is_fine, normal.contains(&reason), "{reason}");
    }
}

#[test]
fn the_headline_names_all_that_is_down_and_calls_nothing_up_that_is_unchecked() {
    let mut status = with_pool(0);
    status["dependencies"] = json!([{ "name": "billing", "condition": "unchecked", "breaker": "closed" }]);
    assert_eq!(headline_after(&status, &[], 0), "billing has not been checked");
    status["amqp"] = json!({ "condition": "down" });
    status["postgres"]["clusters"][0]["condition"] = "down".into();
    assert_eq!(headline_after(&status, &[], 0), "Postgres and the broker are down");
    status["amqp"]["condition"] = "silent".into();
    assert_eq!(headline_after(&status, &[], 0), "Postgres is down. The broker does not answer");
}

#[test]
fn a_standby_that_is_left_out_is_in_the_headline_unless_it_was_promoted_or_is_long_gone() {
    let headline = |promoted: bool, seen_at: &str| {
        let mut status = with_pool(0);
        status["now"] = "2026-01-01T12:00:00Z".into();
        let standby =
            json!({ "left_out": "why", "promoted": promoted, "seen_at": format!("2026-01-01T{seen_at}:00Z") });
        status["postgres"]["clusters"][0]["standbys"] = json!([standby]);
        headline_after(&status, &[], 0)
    };
    assert_eq!(headline(false, "11:30"), "A standby gets no reads");
    assert_eq!([headline(true, "11:30"), headline(false, "10:30")], ["Everything is up"; 2]);
}

#[test]
fn a_peers_trouble_is_added_unless_this_replica_has_it_too() {
    let [down, paused] = [
        Trouble::new(Severity::Down, "postgres_down", "Postgres is down"),
        Trouble::warning("paused", "riprap is paused"),
    ];
    let peers = json!([{ "address": "b:1", "troubles": [down, paused] }]);
    let mut report = Report::from_iter([("troubles".into(), json!([paused])), ("peers".into(), peers)]);
    add_peers(&mut report);
    assert_eq!(report["headline"], "Postgres is down on another replica");
    assert_eq!(Vec::from_iter(items(&report["troubles"]).map(|it| it["replica"].as_str())), [Some("b:1"), None]);
}
