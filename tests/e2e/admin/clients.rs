//! The list of clients, and ending one of them.

use serde_json::{Value, json};

use super::command::at;
use super::http::ask;
use super::{Fixture, HOSTILE, WITH_TOKEN, assert_has, serverless};
use crate::harness::amqp::{Kind, Queue, Settlement};
use crate::harness::frontend::{bind, execute, function_call, parse, query, sync};
use crate::harness::{Database, Port, Riprap, Wire, eventually, wait_until};

async fn list(riprap: &Riprap, filter: &str) -> Vec<Value> {
    serde_json::from_value(ask(riprap.admin, &format!("GET /clients?{filter}"), &[]).await.json(200)).unwrap()
}

/// The client's row, once it is in `state`.
async fn row(riprap: &Riprap, client: &Wire, state: &str) -> Value {
    let find = async || list(riprap, &format!("state={state}")).await.into_iter().find(|it| it["pid"] == client.pid());
    eventually(state, find).await
}

async fn kill(riprap: &Riprap, row: &Value) {
    riprap.command(&format!("/kill?id={}", row["id"])).await;
}

#[tokio::test]
async fn each_state_shows_with_the_longest_holder_first_and_no_literal() {
    let db = Database::shared().await;
    let riprap = Riprap::start(&db, "max_connections = 3\nconnect_timeout = '10m'").await;
    let [mut holder, mut pinned, mut active, mut waiter, idle] =
        db.via(&riprap).wires(5).await.try_into().ok().unwrap();
    waiter.request([parse("named", "SELECT $$hunter2$$ AS waits"), sync()]).await;
    holder.run("SET application_name = 'billing'").await;
    holder.run("BEGIN").await;
    let backend = holder.backend().await;
    holder.run("SELECT 'hunter2', 4111 /* hunter2 */").await;
    pinned.run("SELECT pg_advisory_lock(4111)").await;
    active.send([parse("", "SELECT pg_sleep(4111), $1::text"), bind("", "", &["hunter2"]), execute(""), sync()]).await;
    db.wait_for_sleeper().await;
    waiter.send([bind("", "named", &[]), execute(""), sync()]).await;
    riprap.wait_for_waiters(1).await;

    let rows = list(&riprap, "").await;
    let seen = rows.iter().map(|row| json!([row["pid"], row["state"], row["statement"], row["pinned"]]));
    let expected = [
        json!([holder.pid(), "idle_in_transaction", "SELECT ?, ?", null]),
        json!([pinned.pid(), "pinned", "SELECT pg_advisory_lock(?)", "advisory_lock"]),
        json!([active.pid(), "active", "SELECT pg_sleep(?), $1::text", null]),
        json!([waiter.pid(), "waiting", "SELECT ? AS waits", null]),
        json!([idle.pid(), "idle", null, null]),
    ];
    assert_eq!(seen.collect::<Vec<_>>(), expected);
    assert_eq!(json!([rows[0]["server_pid"].to_string(), rows[0]["address"]]), json!([backend, "127.0.0.1"]));
    for (name, value) in rows[0].as_object().unwrap() {
        assert!(!value.is_object() && !value.is_array(), "{name}");
        assert!(include_str!("../../../docs/clients.md").contains(&format!("`{name}`")), "{name}");
    }
    for filter in ["application=billing", "limit=1", &format!("database={}&state=idle_in_transaction", db.name)] {
        assert_eq!(list(&riprap, filter).await.iter().map(|row| &row["id"]).collect::<Vec<_>>(), [&rows[0]["id"]]);
    }
    assert!(list(&riprap, "user=nobody").await.is_empty() && list(&riprap, "protocol=amqp").await.is_empty());
    assert_eq!(list(&riprap, "limit=0").await.len(), rows.len());
    assert_eq!(riprap.get("/clients?usr=nobody").await.0, 400);

    let table = at(riprap.admin, &["clients"]).exits(0).await;
    assert_has(table.lines().nth(2).unwrap(), &[&rows[0]["id"].to_string(), "billing", "idle_in_transaction"]);
    let printed = at(riprap.admin, &["clients", "--json", "--state", "waiting"]).exits(0).await;
    assert_eq!(serde_json::from_str::<Value>(&printed).unwrap()[0]["id"], rows[3]["id"]);
}

#[tokio::test]
async fn a_client_never_shows_the_statement_of_the_one_before() {
    let db = Database::shared().await;
    let riprap = Riprap::start(&db, "max_connections = 1").await;
    db.via(&riprap).wire().await.run("SELECT 1 AS earlier").await;
    let mut next = db.via(&riprap).wire().await;
    next.run("BEGIN").await;
    next.request([function_call(715, &["0"])]).await;
    let row = row(&riprap, &next, "idle_in_transaction").await;
    assert_eq!((row["server_pid"].is_number(), &row["statement"]), (true, &Value::Null));
}

#[tokio::test]
async fn a_kill_on_a_peer_rolls_back_and_frees_the_pool() {
    let (db, ports) = (Database::shared().await, [Port::reserve(), Port::reserve()]);
    db.run("CREATE TABLE t (n int)").await;
    let settings = |own| format!("max_connections = 1\nconnect_timeout = '10m'\n{}", Riprap::among(own, &ports));
    let (asked, owner) =
        (Riprap::start(&db, &settings(&ports[0])).await, Riprap::start(&db, &settings(&ports[1])).await);
    let (mut holder, mut waiter) = (db.via(&owner).wire().await, db.via(&owner).wire().await);
    holder.run("BEGIN; INSERT INTO t VALUES (1)").await;
    waiter.start("SELECT count(*) FROM t").await;
    owner.wait_for_waiters(1).await;

    let rows = list(&asked, "").await;
    assert_eq!(json!([rows.len(), rows[0]["pid"], rows[0]["replica"]]), json!([2, holder.pid(), owner.admin]));
    assert!(list(&asked, "peers=false").await.is_empty());
    let id = rows[0]["id"].to_string();
    assert_has(&at(asked.admin, &["kill", &id]).exits(0).await, &["ended", &id, &owner.admin.to_string()]);
    holder.until_closed().await.assert_fatal("57P01");
    assert_eq!(waiter.reply().await.value(), "0");
    assert_has(owner.wait_for_event("client_killed").await["detail"].as_str().unwrap(), &[&id]);
    assert_has(&at(asked.admin, &["kill", &id]).exits(1).await, &["no client has the id"]);

    drop(owner);
    assert_has(&at(asked.admin, &["clients"]).exits(1).await, &["cannot list the clients of"]);
}

#[tokio::test]
async fn a_kill_stops_a_statement_that_ignores_cancels_and_never_claims_its_outcome() {
    let db = Database::shared().await;
    db.run("CREATE TABLE t (n int)").await;
    let riprap = Riprap::start(&db, "query_timeout = '10m'").await;
    let stubborn = "LOOP BEGIN PERFORM pg_sleep(600); EXCEPTION WHEN query_canceled THEN NULL; END; END LOOP";
    for (begin, code) in [("BEGIN", "57P01"), ("SELECT 1", "08R07")] {
        let mut client = db.via(&riprap).wire().await;
        client.run(begin).await;
        client.start(format!("DO $$ BEGIN INSERT INTO t VALUES (1); {stubborn}; END $$")).await;
        db.wait_for_sleeper().await;
        kill(&riprap, &row(&riprap, &client, "active").await).await;
        client.until_closed().await.assert_fatal(code);
        db.wait_for_backends(0, "query LIKE 'DO %'").await;
    }
    assert_eq!(riprap.status().await["headline"], "Everything is up");
    assert_eq!(db.value("SELECT count(*) FROM t").await, "0");
}

#[tokio::test]
async fn a_killed_statement_cannot_catch_a_cancel_and_commit() {
    let db = Database::shared().await;
    db.run("CREATE TABLE t (n int)").await;
    let riprap = Riprap::start(&db, "query_timeout = '10m'").await;
    let mut client = db.via(&riprap).wire().await;
    let sleep = "BEGIN PERFORM pg_sleep(600); EXCEPTION WHEN query_canceled THEN NULL; END";
    client.start(format!("DO $$ BEGIN INSERT INTO t VALUES (1); {sleep}; END $$")).await;
    db.wait_for_sleeper().await;
    kill(&riprap, &row(&riprap, &client, "active").await).await;
    db.wait_for_backends(0, "query LIKE 'DO %'").await;
    assert_eq!(db.value("SELECT count(*) FROM t").await, "0");
}

#[tokio::test]
async fn a_kill_stops_a_statement_on_a_server_that_has_no_room_for_a_login() {
    let db = Database::shared().await;
    let riprap = Riprap::start(&db, "query_timeout = '10m'").await;
    let (mut client, mut admin) = (db.via(&riprap).wire().await, db.admin().await);
    client.start("DO $$ BEGIN PERFORM pg_sleep(600); END $$").await;
    db.wait_for_sleeper().await;
    db.alter_role("CONNECTION LIMIT 0").await;
    kill(&riprap, &row(&riprap, &client, "active").await).await;
    let left = format!("SELECT count(*) FROM pg_stat_activity WHERE usename = '{}' AND query LIKE 'DO %'", db.user);
    wait_until("the statement to end", async || admin.query(&left).await.value() == "0").await;
}

#[tokio::test]
async fn a_client_that_is_killed_during_an_outage_is_not_replayed() {
    let Fixture { mut client, riprap, relay, db } = Fixture::new("").await;
    db.run("CREATE TABLE t (n int)").await;
    let mut spared = db.via(&riprap).wire().await;
    client.run("BEGIN; INSERT INTO t VALUES (1)").await;
    spared.run("BEGIN; INSERT INTO t VALUES (2)").await;
    relay.go_down();
    client.send([query("COMMIT")]).await;
    spared.send([query("COMMIT")]).await;
    kill(&riprap, &row(&riprap, &client, "recovering").await).await;
    assert_eq!(client.until_closed().await.error().severity(), "FATAL");
    relay.heal();
    spared.reply().await.ok();
    assert_eq!(db.value("SELECT array_agg(n) FROM t").await, "{2}");
}

#[tokio::test]
async fn a_cancel_leaves_the_client_connected_and_says_if_nothing_was_running() {
    let Fixture { mut client, riprap, db, relay: _relay } = Fixture::new("").await;
    let id = row(&riprap, &client, "idle").await["id"].to_string();
    assert_has(&at(riprap.admin, &["kill", "--cancel", &id]).exits(1).await, &["no statement"]);
    client.start("SELECT pg_sleep(600)").await;
    db.wait_for_sleeper().await;
    at(riprap.admin, &["kill", "--cancel", &id]).exits(0).await;
    client.reply().await.assert_error("57014");
    client.assert_usable().await;
    assert_eq!(riprap.events("statement_cancelled").len(), 1);
}

#[tokio::test]
async fn a_client_whose_task_is_busy_is_not_taken_for_gone() {
    let Fixture { riprap, db, relay, client: _idle } = Fixture::new("").await;
    db.alter_role("REPLICATION").await;
    let mut stream = db.via(&riprap).param("replication", "database").wire().await;
    let busy = row(&riprap, &stream, "active").await;
    // The task of a replication client waits until the server has taken its cancel.
    relay.hold_new_connections();
    riprap.command(&format!("/kill?id={}&cancel=true", busy["id"])).await;
    let list_and_heal = async {
        let listed = ask(riprap.admin, "GET /clients", &[]).await;
        relay.heal();
        listed
    };
    let ((), listed) = tokio::join!(kill(&riprap, &busy), list_and_heal);
    assert_has(&listed.head, &["riprap-unanswered: this replica"]);
    stream.until_closed().await;
}

#[tokio::test]
async fn a_killed_consumer_loses_no_message() {
    let queue = Queue::new(Kind::Classic).await;
    let riprap = Riprap::amqp(queue.broker(), "quick = { first_pause = '10m', max_pause = '10m' }").await;
    queue.put(["failed", "held", "held too"]).await;
    let mut consumer = queue.login.via(&riprap).client().await;
    consumer.consume(&queue.name).await;
    consumer.take(Settlement::Requeue).await;
    consumer.delivery().await;
    consumer.delivery().await;
    consumer.sync().await;

    assert!(list(&riprap, "queue=other").await.is_empty());
    let row = list(&riprap, &format!("queue={}", queue.name)).await.remove(0);
    assert_eq!(
        json!([row["state"], row["queues"], row["unsettled"], row["waiting"]]),
        json!(["active", [queue.name], 2, 1])
    );
    assert_eq!(riprap.request("POST", &format!("/kill?id={}&cancel=true", row["id"])).await.0, 409);
    kill(&riprap, &row).await;
    assert_eq!(consumer.until_closed().await.unwrap().reply_code, 320);
    queue.assert_holds(["failed", "held", "held too"]).await;
}

#[tokio::test]
async fn a_filter_takes_whole_queue_names_and_any_spelling_of_an_address() {
    let first = Queue::new(Kind::Classic).await;
    let (riprap, queue) =
        (Riprap::amqp(first.broker(), "").await, first.suffixed(",b").create(Kind::Classic, []).await);
    let mut consumer = queue.login.via(&riprap).client().await;
    consumer.consume(&queue.name).await;
    for filter in [&format!("queue={}", queue.name), "address=::FFFF:127.0.0.1"] {
        assert_eq!(list(&riprap, filter).await[0]["queues"], json!([queue.name]));
    }
    for part in [&first.name, "b"] {
        assert!(list(&riprap, &format!("queue={part}")).await.is_empty(), "{part}");
    }
}

#[tokio::test]
async fn names_stay_text_in_the_terminal() {
    let fixture = Fixture::new("").await;
    let client = fixture.hostile_client().await;
    let id = row(&fixture.riprap, &client, "pinned").await["id"].to_string();
    for command in [&["clients"][..], &["clients", "--json"], &["kill", &id]] {
        let output = at(fixture.riprap.admin, command).exits(0).await;
        assert!(output.contains(&HOSTILE[..20]) && !output.contains('\x1b'), "{output}");
    }
}

#[tokio::test]
async fn the_routes_are_guarded() {
    let (riprap, _server) = serverless(WITH_TOKEN).await;
    for (method, path) in [("GET", "/clients"), ("GET", "/peer/clients"), ("POST", "/kill?id=1")] {
        assert_eq!(ask(riprap.admin, &format!("{method} {path}"), &[]).await.status, 401);
    }
}
