//! Measures what each driver does with each signal, and holds the docs' table to it.

use futures_util::future::join_all;

use super::driver::{Driver, Kind};
use super::{DOCS, signals_sent};
use crate::harness::{Database, REPORTING, Relay, Riprap, Wire, wait_until};

const SETTINGS: &str = "max_connections = 1\noutage_timeout = '100ms'";

/// A write to `fatal` ends its server session in the middle of the commit.
const SCHEMA: &str = "
    CREATE TABLE t (word text);
    CREATE TABLE fatal (word text);
    CREATE FUNCTION die() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN PERFORM pg_terminate_backend(pg_backend_pid()), pg_sleep(600); END';
    CREATE CONSTRAINT TRIGGER die AFTER INSERT ON fatal INITIALLY DEFERRED
        FOR EACH ROW EXECUTE FUNCTION die()";

const COLUMNS: [(Kind, &str); 6] = [
    (Kind::Psycopg, "psycopg"),
    (Kind::Asyncpg, "asyncpg"),
    (Kind::SqlAlchemy, "SQLAlchemy"),
    (Kind::NodePostgres, "node-postgres"),
    (Kind::Jdbc, "JDBC, HikariCP"),
    (Kind::TokioPostgres, "tokio-postgres"),
];

const ROWS: [(&str, &str); 8] = [
    ("53300", "pool_timeout"),
    ("08001", "unavailable"),
    ("57014", "query_timeout"),
    ("55P03", "lock_not_available"),
    ("40001", "transaction_lost"),
    ("08R07", "outcome_unknown"),
    ("08006", "session_lost"),
    ("57P03", "unavailable"),
];

#[tokio::test]
async fn drivers_meet_signals_as_the_docs_say() {
    // Much of the time goes in waiting, so the drivers wait together.
    let columns = join_all(COLUMNS.map(async |(kind, _)| {
        let mut fixture = Fixture::new(kind).await;
        let mut cells = Vec::new();
        for (code, reason) in ROWS {
            cells.push(fixture.measure(code, reason).await);
        }
        cells
    }))
    .await;

    let titles = COLUMNS.map(|(_, title)| title).join(" | ");
    let mut table = format!("| Signal | {titles} |\n|---|{}\n", "---|".repeat(COLUMNS.len()));
    for (row, (code, reason)) in ROWS.iter().enumerate() {
        let cells: Vec<_> = columns.iter().map(|cells| cells[row].as_str()).collect();
        table += &format!("| {code} `{reason}` | {} |\n", cells.join(" | "));
    }
    assert!(DOCS.contains(&table), "docs/drivers.md should say:\n{table}");
}

/// A driver, riprap and a server, with a relay on either side of riprap.
struct Fixture {
    kind: Kind,
    driver: Driver,
    front: Relay,
    riprap: Riprap,
    back: Relay,
    db: Database,
}

impl Fixture {
    async fn new(kind: Kind) -> Self {
        let db = Database::shared().await;
        db.run(SCHEMA).await;
        let back = Relay::to(&db).await;
        let riprap = Riprap::start(&back, &format!("{SETTINGS}\n{REPORTING}")).await;
        let front = Relay::to(riprap.address).await;
        let mut driver = Driver::start(kind, db.at(front.address)).await;
        driver.tell("transact SELECT 1").await;
        Self { kind, driver, front, riprap, back, db }
    }

    async fn measure(&mut self, code: &str, reason: &str) -> String {
        let (command, blocker) = self.arrange(code).await;
        let connections = self.front.arrivals().len();
        let sent = signals_sent(&self.riprap, reason).await;
        let timeout = match code {
            "53300" => "connect_timeout = '200ms'",
            "57014" => "query_timeout = '1s'",
            "55P03" => "lock_timeout = '50ms'",
            _ => "",
        };
        let answer = self.riprap.with_setting(timeout, self.driver.ask(command)).await;
        let sent = signals_sent(&self.riprap, reason).await - sent;
        let kind = self.kind;
        // A retry would either succeed or draw another signal.
        assert!(answer != "ok" && sent == 1.0, "{kind:?} retried {code}: {answer}, {sent} signals");

        drop(blocker);
        self.back.heal();
        let login = self.db.via(&self.riprap);
        wait_until("riprap to find the server", async || match login.attempt().await {
            Ok(mut client) => client.query("SELECT 1").await.code().is_none(),
            Err(_) => false,
        })
        .await;
        self.driver.tell("transact SELECT 1").await;

        let connection = match code {
            "57P03" => "refused",
            _ if self.front.arrivals().len() == connections => "kept",
            _ => "closed",
        };
        match answer.as_str() {
            // Whether a driver's rollback meets the closed socket, and hides the code, is a race.
            _ if code == "08006" => connection.to_owned(),
            "error" => format!("{connection}, no code"),
            other if other != code => format!("{connection}, as {other}"),
            _ => connection.to_owned(),
        }
    }

    /// Gives a command that will meet the signal, and any client that blocks it.
    async fn arrange(&mut self, code: &str) -> (&'static str, Option<Wire>) {
        let mut blocker = None;
        let command = match code {
            "53300" => {
                blocker
                    .insert(self.db.via(&self.riprap).wire().await)
                    .run("SET idle_in_transaction_session_timeout = 0; BEGIN; SELECT 1")
                    .await;
                "transact TABLE t"
            }
            "08001" => {
                self.go_down().await;
                "transact TABLE t"
            }
            "57014" => "transact SELECT pg_sleep(600)",
            "55P03" => {
                blocker.insert(self.db.admin().await).run("BEGIN; LOCK t").await;
                "transact TABLE t"
            }
            "40001" => {
                self.back.lose_answer_to("in_a_transaction");
                "transact INSERT INTO t VALUES ('in_a_transaction')"
            }
            "08R07" => "transact INSERT INTO fatal VALUES ('commit')",
            "08006" => {
                self.driver.tell("transact CREATE TEMP TABLE pin ()").await;
                self.back.lose_answer_to("while_pinned");
                "transact INSERT INTO t VALUES ('while_pinned')"
            }
            "57P03" => {
                self.go_down().await;
                // A login that riprap remembers would be let in.
                "connect postgres"
            }
            _ => unreachable!(),
        };
        (command, blocker)
    }

    /// Returns once riprap knows: until then it would try its idle connection.
    async fn go_down(&self) {
        let mut client = self.db.via(&self.riprap).wire().await;
        self.back.go_down();
        let refused = async || client.query("SELECT 1").await.code().is_some_and(|code| code == "08001");
        wait_until("riprap to miss the server", refused).await;
    }
}
