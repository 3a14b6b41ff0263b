//! A database behind a small pool, and a reference database with the same contents to connect to directly.

use super::compare::ComparedClient;
use crate::harness::{Database, Login, Riprap, Wire, wait_until};

/// What riprap's default bounds come to on a direct connection.
const BOUNDS: &str = "-c lock_timeout=10s -c statement_timeout=30s -c idle_in_transaction_session_timeout=60s";

pub struct Fixture {
    pub db: Database,
    pub riprap: Riprap,
    /// A role that the owner may become.
    pub other_role: String,
    reference: Login,
}

impl Fixture {
    pub async fn pool_of(connections: usize) -> Self {
        Self::with(&format!("max_connections = {connections}")).await
    }

    pub async fn with(settings: &str) -> Self {
        let db = Database::shared().await;
        let (user, other_role) = (&db.user, format!("{}_other", db.user));
        let name = format!("{}_reference", db.name);
        let grant = format!("CREATE ROLE {other_role}; GRANT {other_role} TO {user}");
        let mut admin = db.admin().await;
        admin.run(grant).await;
        admin.run(format!("CREATE DATABASE {name} OWNER {user} TEMPLATE template0")).await;
        let reference = db.direct().database(&name).param("options", BOUNDS);
        Self { riprap: Riprap::start(&db, settings).await, db, other_role, reference }
    }

    /// Replaces riprap, and so its pool.
    pub async fn restart(&mut self, settings: &str) {
        self.riprap = Riprap::start(&self.db, settings).await;
    }

    /// Runs `sql` as the owner in both databases.
    pub async fn setup(&self, sql: &str) {
        self.db.run(sql).await;
        self.reference.wire().await.run(sql).await;
    }

    pub fn login(&self) -> Login {
        self.db.via(&self.riprap)
    }

    /// A client of the pool alone, for what has no counterpart on a direct connection.
    pub async fn client(&self) -> Wire {
        self.login().wire().await
    }

    pub async fn compared_client(&self) -> ComparedClient {
        self.compared_client_with(&[]).await
    }

    pub async fn compared_client_with(&self, startup: &[(&str, &str)]) -> ComparedClient {
        let connect = async |login: Login| {
            let with = |login: Login, &(name, value)| login.param(name, value);
            startup.iter().fold(login, with).wire().await
        };
        let (direct, pooled) = tokio::join!(connect(self.reference.clone()), connect(self.login()));
        ComparedClient { direct, pooled }
    }

    /// In a pool of two, keeps the connection that `client` used last busy, so that it must move.
    pub async fn force_to_move(&self, client: &mut Wire) -> Wire {
        let last = client.backend().await;
        let (mut first, mut second) = (self.client().await, self.client().await);
        for blocker in [&mut first, &mut second] {
            blocker.run("BEGIN; SELECT 1").await;
        }
        if first.backend().await != last {
            std::mem::swap(&mut first, &mut second);
        }
        assert_eq!(first.backend().await, last);
        second.run("COMMIT").await;
        first
    }

    pub async fn assert_pinned(&self, why: &str) {
        wait_until(&format!("a pin after {why}"), async || self.has_pin().await).await;
    }

    pub async fn wait_until_unpinned(&self, why: &str) {
        wait_until(&format!("no pin after {why}"), async || !self.has_pin().await).await;
    }

    async fn has_pin(&self) -> bool {
        self.riprap.metrics().await.sum("riprap_postgres_pinned_clients", &[]) > 0.0
    }
}

/// SQL for a setting's value. One that is not set reads as `''`, as it may behind a pool.
pub fn setting(name: &str) -> String {
    format!("coalesce(current_setting('{name}', true), '')")
}
