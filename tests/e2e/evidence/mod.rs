//! What became of a commit whose answer was lost. Each test first shows what the real server does.

mod links;
mod promotions;
mod restarts;
mod rights;
mod standbys;

use crate::harness::{Database, Postgres, Relay, Riprap, Wire, wait_until};

/// Nothing writes WAL to disk in the background, and standbys come back at once.
const SERVER: &str = "wal_writer_delay = 10s\nbgwriter_delay = 10s\nwal_retrieve_retry_interval = 20ms";
const PATIENT: &str = "outage_timeout = '1m'\nconnect_timeout = '1m'";
const INSERT: &str = "INSERT INTO t VALUES ('ours')";
const OURS: &str = "SELECT count(*) FROM t WHERE who = 'ours'";

/// A client of riprap, whose way to a database with a table `t` leads through a relay.
struct Fixture {
    client: Wire,
    riprap: Riprap,
    relay: Relay,
    db: Database,
}

/// The client's transaction, as the server shows it.
struct Written {
    id: String,
    lsn: String,
}

async fn server() -> (Postgres, Database) {
    let server = Postgres::with(SERVER).await;
    let db = with_table(server.database().await).await;
    (server, db)
}

async fn with_table(db: Database) -> Database {
    db.run("CREATE TABLE t (who text); GRANT ALL ON t TO PUBLIC").await;
    db
}

impl Fixture {
    async fn new(db: &Database, settings: &str) -> Self {
        let relay = Relay::to(db).await;
        let riprap = Riprap::start(&relay, &format!("{PATIENT}\n{settings}")).await;
        let client = db.via(&riprap).wire().await;
        Self { client, riprap, relay, db: db.clone() }
    }

    async fn write(&mut self) -> Written {
        self.client.run("BEGIN").await;
        self.client.run(INSERT).await;
        let sql = "SELECT backend_xid, pg_current_wal_insert_lsn() FROM pg_stat_activity \
            WHERE backend_xid IS NOT NULL AND datname = current_database()";
        let [id, lsn] = self.db.admin().await.run(sql).await.rows().concat().try_into().unwrap();
        Written { id, lsn }
    }

    /// riprap reaches no server until the relay is healed.
    async fn lose_commit(&mut self) {
        self.relay.hold_new_connections();
        self.relay.lose_request("COMMIT");
        self.client.start("COMMIT").await;
        self.relay.wait_for_fault().await;
    }

    /// riprap reaches no server until the relay is healed.
    async fn lose_answer(&mut self) {
        let before = self.db.value(OURS).await;
        self.relay.hold_new_connections();
        self.relay.lose_answer_to("COMMIT");
        self.client.start("COMMIT").await;
        wait_until("the commit", async || self.db.value(OURS).await != before).await;
    }

    /// The client gets its ordinary answer, by this `outcome`, and its row is there once.
    async fn assert_carried(&mut self, outcome: &str) {
        self.relay.heal();
        assert_eq!(self.client.reply().await.ok().assert_status('I').commands(), ["COMMIT"]);
        assert_eq!(self.client.value(OURS).await, "1");
        self.assert_counted(&[("outcome", outcome)], 1).await;
    }

    async fn assert_unknown(&mut self, reason: &str) {
        self.relay.heal();
        self.client.reply().await.assert_signal("08R07", "unknown", "outcome_unknown");
        self.assert_counted(&[("outcome", "unknown"), ("reason", reason)], 1).await;
    }

    async fn assert_counted(&self, labels: &[(&str, &str)], count: u8) {
        let (name, metrics) = ("riprap_postgres_recoveries_total", self.riprap.metrics().await);
        let lines = Vec::from_iter(metrics.0.lines().filter(|line| line.starts_with(name)));
        assert_eq!(metrics.sum(name, labels), f64::from(count), "{labels:?} in {lines:#?}");
    }
}

impl Written {
    /// Commits a stranger's transactions until the server calls this one committed, although its row is not there.
    async fn give_id_to_a_stranger(&self, server: &Postgres, db: &Database) {
        let mut stranger = db.at(server.address()).wire().await;
        let status = format!("SELECT pg_xact_status('{}')", self.id);
        stranger.query(&status).await.assert_error("22023");
        let write = "INSERT INTO t VALUES ('stranger') RETURNING pg_current_xact_id()";
        wait_until("the id to be given out again", async || stranger.value(write).await == self.id).await;
        assert_eq!((stranger.value(status).await, stranger.value(OURS).await), ("committed".into(), "0".into()));
    }

    async fn is_before_end_of_recovery(&self, server: &Postgres) -> bool {
        server.admin().await.value(format!("SELECT pg_last_wal_replay_lsn() > '{}'", self.lsn)).await == "t"
    }
}
