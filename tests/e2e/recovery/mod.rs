//! Recovery sweeps and `riprap recover`, against real servers.

mod command;
mod connections;
mod keys;
mod recipes;
mod replicas;
mod sweeps;

use std::net::SocketAddr;

use crate::cli::{finish, riprap};
use crate::harness::{Database, Folder, Riprap};

/// `fixes` counts how often each job was recovered.
const JOBS: &str = "CREATE TABLE jobs (id int PRIMARY KEY, stuck bool DEFAULT true, fixes int DEFAULT 0)";
const FIX: &str = "UPDATE jobs SET stuck = false, fixes = fixes + 1 WHERE id = $1";

/// A `[[recovery]]` called `jobs`, which by default never runs for the passing of time.
#[derive(Clone)]
struct Sweep(toml::Table);

impl Sweep {
    fn at(url: &str) -> Self {
        Self(toml::Table::new())
            .with("name", "jobs")
            .with("url", url)
            .with("every", "1h")
            .with("find", "SELECT id FROM jobs WHERE stuck ORDER BY id; -- oldest first")
            .with("claim", "SELECT FROM jobs WHERE id = $1 AND stuck FOR UPDATE")
            .with("fix", FIX)
    }

    fn of(db: &Database) -> Self {
        Self::at(&db.direct().url())
    }

    fn with(mut self, key: &str, value: impl Into<toml::Value>) -> Self {
        self.0.insert(key.into(), value.into());
        self
    }

    fn section(&self) -> String {
        format!("[[recovery]]\n{}", self.0)
    }

    /// A riprap that has no `[postgres]`.
    async fn serve(&self) -> Riprap {
        Riprap::without_gateway(&self.section()).await
    }

    /// A riprap whose `[postgres]` has these bounds.
    async fn serve_under(&self, server: SocketAddr, bounds: &str) -> Riprap {
        Riprap::start(server, &format!("{bounds}\n{}", self.section())).await
    }

    /// The exit code and output of a command that is given this sweep as its settings.
    async fn command(&self, args: &[&str]) -> (i32, String) {
        let folder = Folder::new();
        finish(riprap(args).arg("--config").arg(folder.write("proxy.toml", self.section()))).await
    }

    async fn recover(&self) -> (i32, String) {
        self.command(&["recover", "jobs"]).await
    }
}

async fn with_jobs(db: Database, count: u32) -> Database {
    db.run(&format!("{JOBS}; INSERT INTO jobs SELECT generate_series(1, {count})")).await;
    db
}

/// Waits until these are the jobs that are stuck, as in `{1,2}`.
async fn wait_for_stuck(db: &Database, ids: &str) {
    db.admin().await.wait_for("SELECT ARRAY(SELECT id FROM jobs WHERE stuck ORDER BY id)", ids).await;
}

async fn wait_for_sweeps(riprap: &Riprap, result: &str, count: u8) {
    riprap.wait_for_metric("riprap_recovery_sweeps_total", &[("result", result)], count.into()).await;
}

/// A fix that changes its job and then, for the job `id`, waits for advisory lock 1.
fn fix_that_stalls_at(id: u32) -> String {
    format!("WITH fixed AS ({FIX} RETURNING id) SELECT pg_advisory_xact_lock(1) FROM fixed WHERE id = {id}")
}
