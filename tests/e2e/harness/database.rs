//! One test's own database and role.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicU32, Ordering};

use super::{Login, Postgres, Riprap, Wire};

#[derive(Clone)]
pub struct Database {
    pub name: String,
    /// The owner: not a superuser.
    pub user: String,
    pub password: String,
    /// The server's address.
    pub address: SocketAddr,
    /// The server's major version.
    pub version: u32,
    superuser: Login,
}

impl Database {
    /// A new database on the shared server.
    pub async fn shared() -> Self {
        Postgres::shared().await.database().await
    }

    pub(super) async fn create(superuser: Login, address: SocketAddr) -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(1);
        let n = NEXT.fetch_add(1, Ordering::Relaxed);
        let (name, user, password) = (format!("db_{n}"), format!("user_{n}"), format!("secret-{n}"));
        let mut admin = superuser.wire().await;
        admin.run(format!("CREATE ROLE {user} LOGIN PASSWORD '{password}'")).await;
        admin.run(format!("CREATE DATABASE {name} OWNER {user} TEMPLATE template0")).await;
        let superuser = superuser.database(&name);
        Self { name, user, password, address, version: admin.version(), superuser }
    }

    /// The owner's login, straight to the server.
    pub fn direct(&self) -> Login {
        self.at(self.address).direct()
    }

    /// The owner's login, through riprap.
    pub fn via(&self, riprap: &Riprap) -> Login {
        self.at(riprap.address)
    }

    /// The owner's login at any address, such as a standby's or a relay's.
    pub fn at(&self, address: SocketAddr) -> Login {
        Login::new(address, &self.user, &self.password, &self.name)
    }

    /// A superuser's connection to this database, straight to the server.
    pub async fn admin(&self) -> Wire {
        self.superuser.wire().await
    }

    /// Runs `sql` as the owner, straight on the server.
    pub async fn run(&self, sql: &str) {
        self.as_owner().await.run(sql).await;
    }

    /// The one value that `sql` gives the owner, straight from the server.
    pub async fn value(&self, sql: &str) -> String {
        self.as_owner().await.value(sql).await
    }

    /// Waits until exactly `count` of the owner's backends match `condition` on `pg_stat_activity`.
    pub async fn wait_for_backends(&self, count: usize, condition: &str) {
        let sql = format!("SELECT count(*) FROM pg_stat_activity WHERE {} AND ({condition})", self.is_own());
        self.admin().await.wait_for(&sql, &count.to_string()).await;
    }

    /// How many backends the owner has now.
    pub async fn backends(&self) -> usize {
        let sql = format!("SELECT count(*) FROM pg_stat_activity WHERE {}", self.is_own());
        self.admin().await.value(sql).await.parse().unwrap()
    }

    /// Waits until one of the owner's backends is inside `pg_sleep`.
    pub async fn wait_for_sleeper(&self) {
        self.wait_for_backends(1, "wait_event = 'PgSleep'").await;
    }

    /// Waits until one of the owner's backends is waiting for a lock.
    pub async fn wait_for_blocked(&self) {
        self.wait_for_backends(1, "wait_event_type = 'Lock'").await;
    }

    /// Makes every statement on `table` wait, until the connection returned is dropped.
    pub async fn lock(&self, table: &str) -> Wire {
        let mut holder = self.admin().await;
        holder.run(format!("BEGIN; LOCK TABLE {table}")).await;
        holder
    }

    /// Changes the owner's role, as in `PASSWORD 'new'`.
    pub async fn alter_role(&self, change: &str) {
        self.admin().await.run(format!("ALTER ROLE {} {change}", self.user)).await;
    }

    /// Ends the owner's backends as an administrator would, and waits until they have gone.
    pub async fn terminate_backends(&self) {
        let list =
            format!("SELECT coalesce(array_agg(pid), '{{}}') FROM pg_stat_activity WHERE usename = '{}'", self.user);
        let mut admin = self.admin().await;
        let pids = format!("'{}'::int[]", admin.value(list).await);
        admin.run(format!("SELECT pg_terminate_backend(unnest({pids}))")).await;
        self.wait_for_backends(0, &format!("pid = ANY({pids})")).await;
    }

    /// Leaves out riprap's short-lived checks, which come at times that no test controls.
    fn is_own(&self) -> String {
        format!("usename = '{}' AND application_name <> 'riprap probe'", self.user)
    }

    /// Logs in as the superuser, so that the owner's backends are only those that a test opened.
    async fn as_owner(&self) -> Wire {
        self.superuser.clone().param("role", &self.user).wire().await
    }
}

impl From<&Database> for SocketAddr {
    fn from(database: &Database) -> Self {
        database.address
    }
}
