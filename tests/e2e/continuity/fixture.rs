//! A client of riprap, whose way to its database leads through a relay.

use crate::harness::{Database, Relay, Reply, Riprap, Wire};

pub const RECOVERIES: &str = "riprap_postgres_recoveries_total";

/// `t` has no key, so a doubled write shows. `once` checks its key at the commit.
pub const TABLES: &str = "
    CREATE TABLE t (n int, note text);
    CREATE TABLE keyed (n int PRIMARY KEY);
    CREATE TABLE once (n int UNIQUE DEFERRABLE INITIALLY DEFERRED);
    CREATE FUNCTION put(n int) RETURNS int LANGUAGE sql AS 'INSERT INTO t VALUES (n) RETURNING n';";

pub const INSERT: &str = "INSERT INTO t VALUES (1)";

/// Markers for the relay. The first does not match the `READ COMMITTED` in a query of riprap's own.
pub const COMMIT: &str = "COMMIT\0";
pub const SYNC: &str = "S\0\0\0\x04";

pub struct Fixture {
    pub client: Wire,
    /// The owner's connection, straight to the server.
    pub direct: Wire,
    pub riprap: Riprap,
    pub relay: Relay,
    pub db: Database,
}

impl Fixture {
    pub async fn new(settings: &str) -> Self {
        Self::on(Database::shared().await, "", settings).await
    }

    /// Creates the [`TABLES`] and runs `schema` before riprap starts.
    pub async fn on(db: Database, schema: &str, settings: &str) -> Self {
        let mut direct = db.direct().wire().await;
        direct.run(format!("{TABLES}{schema}")).await;
        let relay = Relay::to(&db).await;
        let riprap = Riprap::start(&relay, settings).await;
        let mut client = db.via(&riprap).wire().await;
        client.assert_usable().await;
        Self { client, direct, riprap, relay, db }
    }

    /// Opens a block, and runs `statements` in it.
    pub async fn begin(&mut self, statements: &[&str]) {
        self.client.run("BEGIN").await;
        for sql in statements {
            self.client.run(sql).await;
        }
    }

    /// The committed values of `t.n`, such as `1 2`.
    pub async fn rows(&mut self) -> String {
        self.direct.value("SELECT coalesce(string_agg(n::text, ' ' ORDER BY n), '') FROM t").await
    }

    pub async fn recoveries(&self, outcome: &str) -> f64 {
        self.riprap.metrics().await.sum(RECOVERIES, &[("outcome", outcome)])
    }

    /// Asserts that the `count`th transaction with this `outcome` and `reason` got `reply`.
    pub async fn assert_reason(&self, reply: &Reply, outcome: &str, reason: &str, count: usize) {
        assert!(reply.error().detail().ends_with(&format!("({reason})")), "expected {reason} in {reply:?}");
        self.riprap.wait_for_metric(RECOVERIES, &[("outcome", outcome), ("reason", reason)], count as f64).await;
    }
}
