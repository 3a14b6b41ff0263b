//! The admin listener: its routes and guards, the commands that use it, and the status page.

mod browser;
mod clients;
pub mod command;
mod commands;
mod events;
mod guards;
pub mod http;
mod page;
mod peers;
mod status;
mod top;
mod troubles;

use std::net::SocketAddr;

use serde_json::Value;

use crate::harness::{Database, Port, Relay, Riprap, Wire, eventually};

const TOKEN: &str = "open-sesame";
const WITH_TOKEN: &str = "[admin]\ntoken = 'open-sesame'";
const BEARER: &str = "Authorization: Bearer open-sesame";
/// A name that would act on a page, a terminal or a stream of events, if it were not kept as text.
const HOSTILE: &str = "<img src=x onerror=alert(1)>\x1b[2J\n\nevent: forged";

/// A client of riprap, whose way to its database leads through a relay.
struct Fixture {
    client: Wire,
    riprap: Riprap,
    relay: Relay,
    db: Database,
}

impl Fixture {
    /// Its statements wait for as long as the test runs.
    async fn new(settings: &str) -> Self {
        let db = Database::shared().await;
        let relay = Relay::to(&db).await;
        let riprap = Riprap::start(&relay, &format!("connect_timeout = '10m'\n{settings}")).await;
        let mut client = db.via(&riprap).wire().await;
        client.assert_usable().await;
        Self { client, riprap, relay, db }
    }

    /// Leaves a statement waiting.
    async fn begin_outage(&mut self) {
        let before = self.riprap.events("connection_failed").len();
        self.relay.go_down();
        self.client.start("SELECT 1").await;
        eventually("the outage", async || self.riprap.events("connection_failed").into_iter().nth(before)).await;
        self.riprap.wait_for_waiters(1).await;
    }

    async fn end_outage(&mut self) {
        self.relay.heal();
        assert_eq!(self.client.reply().await.value(), "1");
    }

    /// A client with this name takes the pool's only connection, and leaves a statement of `client` waiting.
    async fn fill_pool(&mut self, name: &str) -> Wire {
        let mut holder = self.db.via(&self.riprap).param("application_name", name).wire().await;
        holder.run("BEGIN; SELECT 1").await;
        self.client.start("SELECT 1").await;
        holder
    }

    /// A pinned client of a database called [`HOSTILE`], after a prefix.
    async fn hostile_client(&self) -> Wire {
        let name = format!("{}{HOSTILE}", self.db.name);
        self.db.admin().await.run(format!(r#"CREATE DATABASE "{name}" TEMPLATE template0"#)).await;
        let mut client = self.db.via(&self.riprap).database(&name).wire().await;
        client.run("SELECT pg_advisory_lock(1)").await;
        client
    }
}

/// A riprap for tests that need no server, and the port at which its server is down.
async fn serverless(settings: &str) -> (Riprap, Port) {
    let server = Port::reserve();
    (Riprap::start(server.address(), settings).await, server)
}

/// Settings for a broker, a dependency, a forward and a sweep, none of which can be reached.
fn all_else_down(nowhere: &Port) -> String {
    let nowhere = nowhere.address();
    format!(
        "[amqp]
        listen = '127.0.0.1:0'
        servers = ['{nowhere}']
        [dependencies.billing]
        probe = 'http://{nowhere}/health'
        interval = '100ms'
        [[forward]]
        url = 'amqp://guest:hunter2@{nowhere}/'
        queue = 'invoices'
        to = 'http://{nowhere}/invoices'
        [[recovery]]
        name = 'stuck-jobs'
        url = 'postgres://app:hunter2@{nowhere}/app'
        find = 'SELECT 1'
        claim = 'SELECT $1 FOR UPDATE'
        fix = 'SELECT $1'"
    )
}

/// A riprap without a token ignores the one that this sends.
async fn status(admin: SocketAddr) -> Value {
    http::ask(admin, "GET /status", &[BEARER]).await.json(200)
}

/// Waits for the status to have this headline.
async fn headline(admin: SocketAddr, headline: &str) -> Value {
    eventually(headline, async || Some(status(admin).await).filter(|status| status["headline"] == headline)).await
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "no {part:?} in:\n{text}");
    }
}
