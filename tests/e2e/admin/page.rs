//! The status page and the guards, in a real browser.

use axum::Router;
use axum::response::Html;
use axum::routing::get;
use nix::sys::signal::Signal;
use serde_json::json;
use tokio::net::TcpListener;

use super::browser::{Browser, OTHER_SITE};
use super::command::{at, shell};
use super::http::ask;
use super::{BEARER, Fixture, TOKEN, WITH_TOKEN, all_else_down, assert_has, command, serverless, status};
use crate::harness::amqp::{AMQPValue, Broker, Kind, Login, Message, OTHER_HOST, Queue, Settlement, unique};
use crate::harness::{Port, Postgres, Relay, Riprap, frontend};

#[tokio::test]
async fn it_tells_what_is_down_since_when_what_riprap_does_and_what_waits() {
    let (mut fixture, mut browser) = tokio::join!(Fixture::new(WITH_TOKEN), Browser::start());
    browser.open(&format!("http://:{TOKEN}@{}/", fixture.riprap.admin)).await;
    browser.sees("#verdict", &["Everything is up", "1 Postgres client connected"]).await;

    fixture.begin_outage().await;
    let server = fixture.relay.address.to_string();
    let facts =
        ["Postgres is down", &server, "Down for", "since", "Holding new statements", "1 client waiting, the longest"];
    browser.sees("#verdict", &facts).await;
    browser.sees("#timeline", &["Connection failed", &server]).await;
    browser.sees("#charts:has(.outage[d^='M'])", &["Clients waiting"]).await;
    assert_eq!(browser.evaluate("document.title").await, "Postgres is down · riprap");

    fixture.end_outage().await;
    ask(fixture.riprap.admin, "POST /pause?for=10m", &[BEARER]).await.json(200);
    browser.sees("#verdict", &["riprap is paused", "Holding new transactions until", "riprap resume"]).await;

    // Whoever comes later still sees what happened.
    browser.open(&format!("http://{}/?again", fixture.riprap.admin)).await;
    browser.sees("#timeline", &["Connection failed", "Connection restored"]).await;

    fixture.riprap.process.signal(Signal::SIGKILL);
    browser.sees("#verdict", &["This page has lost riprap", "out of date"]).await;
}

#[tokio::test]
async fn it_and_the_status_command_show_how_much_memory_clients_hold() {
    let (mut fixture, mut browser) = tokio::join!(Fixture::new("max_memory = '2560KiB'"), Browser::start());
    for name in ["a", "b", "c", "d", "e", "f", "g", "h"] {
        let sql = format!("COMMIT --{}", "x".repeat(263_000));
        fixture.client.request([frontend::parse(name, sql), frontend::sync()]).await.ok();
        if name == "d" {
            browser.open(&format!("http://{}/", fixture.riprap.admin)).await;
            browser.sees("#verdict", &["Everything is up", "Postgres clients hold 1 MiB of 2.5 MiB"]).await;
        }
    }
    browser.sees("#verdict", &["near their memory limit", "postgres.max_memory", "2 MiB of 2.5 MiB"]).await;
    let printed = command::at(fixture.riprap.admin, &["status"]).exits(0).await;
    assert_has(&printed, &["Postgres memory: 2.0 of 2.5 MiB"]);
}

#[tokio::test]
async fn it_and_the_status_tell_how_many_transactions_were_carried_through_the_last_outage() {
    let (mut fixture, mut browser) = tokio::join!(Fixture::new(""), Browser::start());
    let (admin, mut locker) = (fixture.riprap.admin, fixture.db.via(&fixture.riprap).wire().await);
    fixture.db.run("CREATE TABLE t (n int)").await;
    for (client, sql) in [(&mut fixture.client, "INSERT INTO t VALUES (1)"), (&mut locker, "LOCK t IN ROW SHARE MODE")]
    {
        client.run("BEGIN").await;
        client.run(sql).await;
    }
    fixture.relay.cut();
    fixture.client.run("COMMIT").await;
    locker.query("SELECT 1").await.assert_error("40001");

    let mut outage = status(admin).await["postgres"]["clusters"][0]["last_outage"].take();
    assert!(outage["at"].take().is_string());
    let reasons = json!({"lock": 1});
    assert_eq!(outage, json!({"at": null, "committed": 0, "replayed": 1, "lost": 1, "unknown": 0, "reasons": reasons}));
    assert_has(&at(admin, &["status"]).exits(0).await, &["1 carried through, 1 not (lock: 1)"]);
    browser.open(&format!("http://{admin}/")).await;
    browser.sees("#tables", &["Transactions in the last outage", "lock"]).await;
    browser.sees("#timeline", &["0 had committed, 1 replayed", "1 rolled back, 0 of unknown outcome (lock: 1)"]).await;
}

#[tokio::test]
async fn it_calls_a_server_up_only_after_a_login_and_shows_a_standby_that_has_gone() {
    let (primary, mut browser) = tokio::join!(Postgres::new(), Browser::start());
    let db = primary.database().await;
    let standby = primary.standby().await;
    let relay = Relay::to(standby.address()).await;
    let riprap = Riprap::cluster(&[primary.address(), relay.address], "target = 'prefer-standby'").await;
    browser.open(&format!("http://{}/", riprap.admin)).await;
    browser.sees("#verdict", &["no login has succeeded yet"]).await;
    let mut client = db.via(&riprap).wire().await;
    client.assert_usable().await;
    browser.sees("#tables", &["Standbys", &relay.address.to_string(), "takes reads"]).await;

    relay.go_down();
    client.assert_usable().await;
    browser.sees("#verdict", &["A standby gets no reads", "it cannot be reached"]).await;
}

#[tokio::test]
async fn it_shows_every_kind_of_trouble_on_a_phone_and_names_stay_text() {
    let nowhere = Port::reserve();
    let settings = format!("{}\n[admin]\npeers = ['{}']", all_else_down(&nowhere), nowhere.address());
    let (fixture, mut browser) = tokio::join!(Fixture::new(&settings), Browser::start());
    let _pinned = fixture.hostile_client().await;
    browser.resize(375, 700).await;
    browser.open(&format!("http://{}/", fixture.riprap.admin)).await;
    browser.sees("h1", &["billing", "down"]).await;
    browser.sees("#findings", &["Forwarding has stopped", "stuck-jobs", "No answer from 1 other replica"]).await;
    browser.sees("#summary", &["connected to this replica"]).await;
    browser.sees("#tables", &["Pinned clients", "<img src=x onerror=alert(1)>"]).await;
    assert_eq!(browser.evaluate("document.images.length").await, 0);
    assert_eq!(
        browser.evaluate("document.body.innerText.match(/undefined|NaN|null|hunter2/g)?.join() ?? ''").await,
        ""
    );
    assert_eq!(browser.evaluate("document.documentElement.scrollWidth <= innerWidth").await, true);
    let is_cut_off =
        "[...document.querySelectorAll('main *')].some(it => it.getBoundingClientRect().right > innerWidth)";
    assert_eq!(browser.evaluate(is_cut_off).await, false);
}

#[tokio::test]
async fn it_shows_the_depth_and_age_of_a_forwards_dead_letter_queue() {
    let (queue, nowhere) = (Queue::new(Kind::Classic).await, Port::reserve());
    let parked = queue.parked().create(Kind::Classic, []).await;
    parked.put(vec![Message::persistent("").with_header("x-riprap-failed-at", AMQPValue::Timestamp(1)); 137]).await;
    let (url, to) = (queue.login.url(), nowhere.address());
    let forward = format!("[[forward]]\nurl = '{url}'\nqueue = '{}'\nto = 'http://{to}/'", queue.name);
    let (riprap, mut browser) = tokio::join!(Riprap::without_gateway(&forward), Browser::start());
    browser.open(&format!("http://{}/", riprap.admin)).await;
    browser.sees("#tables", &["Dead-letter queues", &parked.name, "137", " ago"]).await;
}

#[tokio::test]
async fn a_keyboard_leads_from_a_full_pool_to_its_holder_and_ends_it_after_a_confirmation() {
    let settings = format!("max_connections = 1\n{WITH_TOKEN}");
    let (mut fixture, mut browser) = tokio::join!(Fixture::new(&settings), Browser::start());
    let _holder = fixture.fill_pool("<b>report</b>").await;
    browser.open(&format!("http://:{TOKEN}@{}/", fixture.riprap.admin)).await;
    browser.sees("#verdict", &["A pool is full", "1 client waiting", "<b>report</b>", "idle in transaction"]).await;

    // A new trouble goes above this one, and takes neither the focus nor the selection.
    browser.tab_to("#findings [data-end]").await;
    browser.evaluate("getSelection().selectAllChildren(document.querySelector('#findings bdi'))").await;
    ask(fixture.riprap.admin, "POST /pause?for=10m&database=other", &[BEARER]).await.json(200);
    browser.sees("#findings article:first-child", &["A database is paused"]).await;
    assert!(browser.has_focus("#findings [data-end]").await);
    assert_eq!(browser.evaluate("String(getSelection())").await, "<b>report</b>");

    // Enter twice, or Escape, ends nobody.
    for key in ["Enter", "Enter", "Enter", "Escape", "Enter"] {
        browser.press(key).await;
    }
    browser.tab_to("[data-confirm=end]").await;
    browser.wait_for_refresh().await;
    browser.sees("dialog[open]", &["End this client?", "<b>report</b>", "rolled back"]).await;
    assert!(fixture.riprap.events("client_killed").is_empty());
    browser.press("Enter").await;
    assert_eq!(fixture.client.reply().await.value(), "1");
    browser.sees("#outcome", &["Ended client"]).await;
    browser.sees("h1:focus", &["A database is paused"]).await;
}

#[tokio::test]
async fn it_says_that_a_changed_token_was_refused_and_takes_the_new_one() {
    let ((riprap, _server), mut browser) = tokio::join!(serverless(WITH_TOKEN), Browser::start());
    browser.open(&format!("http://:{TOKEN}@{}/", riprap.admin)).await;
    browser.sees("h1", &["Postgres is down"]).await;
    riprap.rewrite("[admin]\ntoken = 'nouveau-clé'");
    ask(riprap.admin, "POST /reload", &[BEARER]).await.json(200);
    browser.sees("#verdict", &["The token was refused", "Enter the new token here"]).await;

    for (token, outcome) in [("wrong", "refused"), ("nouveau-clé", "accepted")] {
        browser.tab_to("input").await;
        browser.type_text(token).await;
        browser.press("Enter").await;
        browser.sees("#outcome", &[outcome]).await;
    }
    browser.sees("h1", &["Postgres is down"]).await;
}

#[tokio::test]
async fn it_counts_hundreds_of_parked_messages_and_after_a_restart_gives_their_causes_and_a_command_that_replays_them()
{
    let login = Login { virtual_host: OTHER_HOST.into(), ..Broker::shared().await.login() };
    let mut browser = Browser::start().await;
    for (kind, count) in [(Kind::Classic, 230), (Kind::Quorum, 3)] {
        let name = unique("--json it's  \"$(x)\" <b>");
        let queue = Queue::named(login.clone(), &name).create(kind, []).await;
        queue.put(vec!["poison"; count]).await;
        let start = async || {
            let riprap = Riprap::amqp(queue.broker(), "").await;
            let mut consumer = login.via(&riprap).client().await;
            consumer.consume(&name).await;
            (riprap, consumer)
        };
        let (title, causes) = (format!("{count} messages are parked"), format!("{count} × rejected"));

        let (mut riprap, mut consumer) = start().await;
        consumer.take_many(count, Settlement::Reject).await;
        browser.open(&format!("http://{}/", riprap.admin)).await;
        browser.sees("#timeline", &[&format!("Message parked ×{count}")]).await;
        browser.sees("#notes", &[&title, &causes]).await;
        consumer.close().await;
        riprap.terminate().await;
        riprap.exits_cleanly().await;

        let (riprap, consumer) = start().await;
        browser.open(&format!("http://{}/", riprap.admin)).await;
        browser.sees("#notes", &[&title, &causes]).await;
        // With a consumer, a replay sends one message at a time.
        consumer.close().await;
        let printed = shell(&browser.text("#notes pre").await).exits(0).await;
        assert_has(&printed, &[&format!("Replayed {count} messages")]);
        queue.wait_for(count.try_into().unwrap()).await;
    }
}

#[tokio::test]
async fn another_sites_page_can_neither_pause_nor_read() {
    let ((riprap, _server), mut browser) = tokio::join!(serverless(""), Browser::start());
    let admin = riprap.admin;
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    let form = Html(format!("<form method=post action='http://{admin}/pause'>A form</form>"));
    tokio::spawn(axum::serve(listener, Router::new().route("/", get(form))).into_future());

    for site in [OTHER_SITE, "127.0.0.1"] {
        browser.open(&format!("http://{site}:{port}/")).await;
        browser.sees("form", &["A form"]).await;
        let post = "fetch(document.forms[0].action, { method: 'POST', mode: 'no-cors' }).catch(() => {})";
        browser.evaluate(post).await;
        browser.evaluate("document.forms[0].submit()").await;
        browser.sees("body", &["another site sent this request"]).await;
    }
    browser.open(&format!("http://{OTHER_SITE}:{}/status", admin.port())).await;
    browser.sees("body", &["ask for localhost"]).await;
    assert_eq!(status(admin).await["state"], "serving");
}
