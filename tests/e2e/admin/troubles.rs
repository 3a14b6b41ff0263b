//! The checks that need no login, and the troubles in `/status` and `riprap status`.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::command::{at, shell};
use super::{Fixture, assert_has, headline, status};
use crate::harness::amqp::{Broker, Kind, Queue, Settlement, User};
use crate::harness::{Certificate, Database, Port, Postgres, Relay, Riprap, Service, eventually, wait_until};

const UNVERIFIED: &str = "Postgres answers, but no login has succeeded yet";

/// Waits until the only server of `riprap` has this `condition`, and returns its part of the status.
async fn server_is(riprap: &Riprap, condition: &str) -> Value {
    let server = async || {
        let mut status = riprap.status().await;
        let server =
            if status["amqp"].is_null() { &mut status["postgres"]["clusters"][0] } else { &mut status["amqp"] };
        (server["condition"] == condition).then(|| server.take())
    };
    eventually(&format!("the server to be {condition}"), server).await
}

#[tokio::test]
async fn without_any_client_a_server_is_seen_to_be_down_to_return_and_to_go_silent() {
    let (db, broker) = (Database::shared().await, Broker::shared().await);
    let (to_db, to_broker) = (Relay::to(&db).await, Relay::to(broker.address()).await);
    to_db.go_down();
    to_broker.go_down();
    let follow = async |riprap: Riprap, relay: &Relay, name: &str, gauge: &str, (condition, back): (&str, &str)| {
        riprap.wait_for_event("connection_failed").await;
        let down = server_is(&riprap, "down").await;
        assert!(down["breaker"] == "holding" && down["last_error"].is_string(), "{down:#}");
        headline(riprap.admin, &format!("{name} is down")).await;
        riprap.wait_for_metric(gauge, &[], 0.0).await;

        relay.heal();
        let up = server_is(&riprap, condition).await;
        assert_eq!((&up["breaker"], &up["last_error"]), (&json!("closed"), &Value::Null));
        headline(riprap.admin, back).await;
        riprap.wait_for_metric(gauge, &[], 1.0).await;
        assert_eq!(riprap.events("connection_failed").len(), 1);

        relay.go_silent();
        headline(riprap.admin, &format!("{name} does not answer")).await;
    };
    tokio::join!(
        follow(Riprap::start(&to_db, "").await, &to_db, "Postgres", "riprap_postgres_up", ("unverified", UNVERIFIED)),
        follow(
            Riprap::amqp(&to_broker, "").await,
            &to_broker,
            "The broker",
            "riprap_amqp_up",
            ("up", "Everything is up")
        ),
    );
}

#[tokio::test]
async fn an_outage_that_only_checks_have_seen_fails_no_client() {
    let db = Database::shared().await;
    let relay = Relay::to(&db).await;
    relay.go_down();
    let riprap = Riprap::start(&relay, "outage_timeout = '1ms'").await;
    server_is(&riprap, "down").await;
    relay.heal();
    db.via(&riprap).wire().await.assert_usable().await;
    assert_eq!(riprap.status().await["headline"], "Everything is up");
}

#[tokio::test]
async fn a_server_that_returns_is_verified_by_a_remembered_login() {
    let db = Database::shared().await;
    let relay = Relay::to(&db).await;
    let riprap = Riprap::start(&relay, "server_idle_timeout = '1ms'").await;
    db.via(&riprap).wire().await.assert_usable().await;
    wait_until("no server connection", async || riprap.connections_to(&relay) == 0).await;
    relay.go_down();
    server_is(&riprap, "down").await;
    relay.heal();
    headline(riprap.admin, "Everything is up").await;
}

#[tokio::test]
async fn checks_leave_nothing_in_the_log_of_a_server_that_has_tls() {
    let server = Postgres::with_tls(&Certificate::new("localhost")).await;
    let (relay, before) = (Relay::to(server.address()).await, server.log());
    let riprap = Riprap::start(&relay, "").await;
    wait_until("a second check", async || {
        riprap.status().await["headline"] == UNVERIFIED && relay.arrivals().len() > 1
    })
    .await;
    assert_eq!(server.log(), before);
}

#[tokio::test]
async fn after_the_first_check_a_broker_is_sent_nothing_that_it_would_log() {
    let relay = Relay::to(Broker::shared().await.address()).await;
    let riprap = Riprap::amqp(&relay, "").await;
    server_is(&riprap, "up").await;
    relay.go_silent_at("AMQP");
    let before = relay.arrivals().len();
    wait_until("two more checks", async || {
        assert_ne!(riprap.status().await["amqp"]["condition"], "silent");
        relay.arrivals().len() >= before + 2
    })
    .await;
}

#[tokio::test]
async fn a_server_that_goes_silent_under_a_statement_is_named_with_what_waits_for_it() {
    let mut fixture = Fixture::new("query_timeout = '10m'").await;
    fixture.relay.go_silent_at("42");
    fixture.client.start("SELECT 42").await;
    let trouble = headline(fixture.riprap.admin, "Postgres does not answer").await["troubles"][0].take();
    assert_has(&trouble["affected"].to_string(), &["1 client waiting for its answer"]);
    assert_eq!(trouble["holders"][0]["pid"], fixture.client.pid());

    fixture.relay.heal();
    assert_eq!(fixture.client.reply().await.value(), "42");
    headline(fixture.riprap.admin, "Everything is up").await;
}

#[tokio::test]
async fn the_status_command_leads_from_a_peers_full_pool_to_its_holder_and_ends_it() {
    let (db, ports) = (Database::shared().await, [Port::reserve(), Port::reserve()]);
    let settings = |own| format!("max_connections = 1\n{}", Riprap::among(&ports[own], &ports));
    let (asked, peer) = (Riprap::start(&db, &settings(0)).await, Riprap::start(&db, &settings(1)).await);
    let name = format!("-{} it's \"$(x)\"\x1b[2J\n.", db.name);
    db.admin().await.run(format!(r#"CREATE DATABASE "{}" TEMPLATE template0"#, name.replace('"', "\"\""))).await;
    let login = db.via(&peer).database(&name);
    let (mut holder, mut victim) = (login.clone().param("application_name", "report").wire().await, login.wire().await);
    holder.run("BEGIN; SELECT 1").await;
    peer.with_setting("connect_timeout = '200ms'", victim.query("SELECT 1")).await.assert_error("53300");

    let printed = at(asked.admin, &["status"]).exits(0).await;
    assert_has(
        &printed,
        &["A pool is full, and clients time out on another replica", "(report, ", "idle in transaction"],
    );
    assert!(!printed.contains('\x1b'), "{printed}");
    let suggested = |start: &str| printed.lines().find(|line| line.trim().starts_with(start)).unwrap();
    assert_has(&shell(suggested("riprap clients")).exits(0).await, &["Postgres clients: 2", "report"]);
    shell(suggested("riprap kill")).exits(0).await;
    victim.assert_usable().await;
}

#[tokio::test]
async fn pins_from_which_nobody_suffers_are_an_event_but_no_trouble() {
    let mut fixture = Fixture::new("max_connections = 2").await;
    fixture.client.run("SELECT pg_advisory_lock(1)").await;
    assert_has(&fixture.riprap.wait_for_event("error").await["detail"].to_string(), &["pinned clients hold 1 of"]);
    assert_eq!(status(fixture.riprap.admin).await["headline"], "Everything is up");
}

#[tokio::test]
async fn a_long_wait_for_a_lock_is_a_trouble_with_the_open_transactions_and_nowait_is_none() {
    let mut fixture = Fixture::new("lock_timeout = '1s'").await;
    fixture.db.run("CREATE TABLE t (n int)").await;
    let (mut holder, admin) = (fixture.db.via(&fixture.riprap).wire().await, fixture.riprap.admin);
    holder.run("BEGIN; LOCK t").await;
    let asked = Instant::now();
    fixture.client.query("DO $$ BEGIN LOCK t NOWAIT; END $$").await.assert_error("55P03");
    // On an overloaded machine, even this can take as long as a wait.
    assert!(asked.elapsed() >= Duration::from_secs(1) || status(admin).await["severity"] == "ok");

    fixture.client.query("TABLE t").await.assert_error("55P03");
    let trouble = headline(admin, "Statements time out waiting for a lock").await["troubles"][0].take();
    assert_eq!(trouble["holders"][0]["pid"], holder.pid());
}

#[tokio::test]
async fn a_lost_transaction_counts_once_although_its_commit_fails_too() {
    let mut fixture = Fixture::new("replay_transactions = false").await;
    fixture.client.run("BEGIN; SELECT 1").await;
    fixture.relay.cut();
    for sql in ["SELECT 2", "COMMIT"] {
        fixture.client.query(sql).await.assert_error("40001");
    }
    fixture.client.assert_usable().await;
    let trouble = headline(fixture.riprap.admin, "Transactions were lost").await["troubles"][0].take();
    assert_has(&trouble["affected"].to_string(), &["Once"]);
}

#[tokio::test]
async fn the_headline_names_refused_parking_until_it_succeeds() {
    let queue = Queue::new(Kind::Classic).await;
    queue.put(["poison"]).await;
    let riprap = Riprap::amqp(queue.broker(), "").await;
    let mut consumer = queue.login.via(&riprap).user(User::Limited).client().await;
    consumer.consume(&queue.name).await;
    consumer.take(Settlement::Reject).await;
    let status = headline(riprap.admin, "Parking is refused").await;
    assert_has(status["troubles"][0]["cause"].as_str().unwrap(), &["configure permission"]);

    queue.parked().create(Kind::Classic, []).await.wait_for(1).await;
    headline(riprap.admin, "Everything is up").await;
}

#[tokio::test]
async fn the_headline_names_a_forward_that_keeps_failing_until_a_post_succeeds() {
    let (queue, mut service) = tokio::join!(Queue::new(Kind::Classic), Service::new());
    queue.put(["order"]).await;
    let (url, to) = (queue.login.url(), service.url("/"));
    let forward = format!("[[forward]]\nurl = '{url}'\nqueue = '{}'\nto = '{to}'", queue.name);
    let riprap = Riprap::without_gateway(&forward).await;
    service.take_many(2, 503).await;
    let failing = headline(riprap.admin, "A forward keeps failing").await;
    assert_has(&failing["troubles"][0].to_string(), &[&queue.name, "503", "2 failed posts in a row"]);
    service.take(200).await;
    headline(riprap.admin, "Everything is up").await;
}

#[tokio::test]
async fn the_headline_names_a_forward_whose_broker_has_gone_silent() {
    let (queue, mut service) = tokio::join!(Queue::new(Kind::Classic), Service::new());
    let relay = Relay::to(queue.broker()).await;
    let (url, to) = (queue.login.at(&relay).url(), service.url("/"));
    let forward = format!("[[forward]]\nurl = '{url}'\nqueue = '{}'\nto = '{to}'", queue.name);
    let riprap = Riprap::without_gateway(&forward).await;
    queue.put(["order"]).await;
    service.take(200).await;
    relay.go_silent();
    let stopped = headline(riprap.admin, "Forwarding has stopped").await;
    assert_has(&stopped["troubles"][0].to_string(), &["does not answer"]);
    relay.heal();
    headline(riprap.admin, "Everything is up").await;
}

#[tokio::test]
async fn a_replica_has_the_peer_that_watches_a_dead_letter_queue_replay_it() {
    let (queue, ports) = (Queue::new(Kind::Classic).await, [Port::reserve(), Port::reserve()]);
    queue.parked().create(Kind::Classic, []).await.put(["one", "two"]).await;
    let asked = Riprap::amqp(queue.broker(), &Riprap::among(&ports[0], &ports)).await;
    let peer = Riprap::amqp(queue.broker(), &Riprap::among(&ports[1], &ports)).await;
    assert_has(&at(asked.admin, &["dlq", "replay", &queue.name]).exits(1).await, &["watches no dead-letter queue"]);

    let mut consumer = queue.login.via(&peer).client().await;
    consumer.consume(&queue.name).await;
    let suggestion = async || {
        let printed = at(asked.admin, &["status"]).exits(0).await;
        printed.lines().find(|line| line.contains("riprap dlq replay")).map(String::from)
    };
    assert_has(&shell(&eventually("the command", suggestion).await).exits(0).await, &["Replayed 2 messages"]);
    consumer.take_many(2, Settlement::Ack).await;

    drop(peer);
    assert_has(
        &at(asked.admin, &["dlq", "replay", &queue.name]).exits(1).await,
        &["no answer from", "may have replayed"],
    );
}

#[tokio::test]
async fn the_headline_names_refused_clients_and_errors_that_nothing_else_explains() {
    let fixture = Fixture::new("max_clients = 1").await;
    fixture.db.via(&fixture.riprap).refusal().await;
    fixture.riprap.rewrite("nonsense = 1");
    assert_eq!(fixture.riprap.request("POST", "/reload").await.0, 422);
    let headline = status(fixture.riprap.admin).await["headline"].to_string();
    assert_has(&headline, &["No room for more Postgres clients", "clients are refused", "has reported an error"]);
}

#[tokio::test]
async fn a_database_that_takes_no_connections_is_a_trouble_and_a_wrong_password_is_not() {
    let (db, other) = (Database::shared().await, Database::shared().await);
    let riprap = Riprap::start(&db, "").await;
    other.via(&riprap).wire().await.assert_usable().await;
    db.via(&riprap).password("wrong").refusal().await.assert_fatal("28P01");
    assert_eq!(riprap.status().await["troubles"], json!([]));
    other.admin().await.run(format!("ALTER DATABASE {} ALLOW_CONNECTIONS false", db.name)).await;
    db.via(&riprap).refusal().await.assert_fatal("55000");
    headline(riprap.admin, "Postgres refuses clients' logins").await;
}
