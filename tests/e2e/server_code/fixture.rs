//! A database whose code can mark a session, behind a small pool.

use crate::harness::{Database, Riprap, Wire};

/// `pure` lies about itself, as a function in an index must.
const MARKERS: &str = "
    CREATE FUNCTION mark() RETURNS text LANGUAGE plpgsql
        AS $$ BEGIN RETURN set_config('app.mark', 'set', false); END $$;
    CREATE FUNCTION pure(n int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN PERFORM mark(); RETURN n; END $$;
    CREATE FUNCTION marks() RETURNS trigger LANGUAGE plpgsql
        AS $$ BEGIN PERFORM mark(); RETURN coalesce(NEW, OLD); END $$";

pub struct Fixture {
    pub db: Database,
    pub riprap: Riprap,
}

impl Fixture {
    /// The owner runs `schema` before riprap starts.
    pub async fn new(connections: usize, schema: &str) -> Self {
        Self::over(database(schema).await, connections).await
    }

    pub async fn over(db: Database, connections: usize) -> Self {
        Self { riprap: Riprap::start(&db, &format!("max_connections = {connections}")).await, db }
    }

    pub async fn client(&self) -> Wire {
        self.db.via(&self.riprap).wire().await
    }

    pub async fn wait_for_pins(&self, count: u8) {
        self.riprap.wait_for_metric("riprap_postgres_pinned_clients", &[], count.into()).await;
    }

    /// In a pool of one, `marked` has just set its mark. Another client can run only if it is not pinned.
    pub async fn assert_mark_follows(&self, marked: &mut Wire, other: &mut Wire, why: &str) {
        assert_eq!(mark_of(other).await, "", "another client has the mark after {why}");
        assert_eq!(mark_of(marked).await, "set", "the mark is lost after {why}");
    }
}

/// A new database with the marking functions and `schema`.
pub async fn database(schema: &str) -> Database {
    let db = Database::shared().await;
    db.run(&format!("{MARKERS}; {schema}")).await;
    db
}

/// The name is in two parts, so that riprap cannot learn it from this query.
pub async fn mark_of(client: &mut Wire) -> String {
    client.value("SELECT coalesce(current_setting('app' || '.' || 'mark', true), '')").await
}
