//! What riprap promises while its servers crash, restart and fail over.

mod abandoned;
mod breaker;
mod crashes;
pub mod failover;
mod holding;
mod hung_logins;
mod lost_sessions;
mod lost_syncs;
mod lost_transactions;
mod moving_address;
mod replay;
mod resets;
mod unknown_outcomes;

use crate::harness::{Database, REPORTING, Relay, Riprap, Wire};

/// A client of riprap, whose way to a database with a table `t` leads through a relay.
struct Fixture {
    client: Wire,
    riprap: Riprap,
    relay: Relay,
    db: Database,
}

impl Fixture {
    async fn new(settings: &str) -> Self {
        let db = Database::shared().await;
        db.run("CREATE TABLE t (n int)").await;
        let relay = Relay::to(&db).await;
        let riprap = Riprap::start(&relay, settings).await;
        let mut client = db.via(&riprap).wire().await;
        client.assert_usable().await;
        Self { client, riprap, relay, db }
    }

    async fn reporting(settings: &str) -> Self {
        Self::new(&format!("{REPORTING}\n{settings}")).await
    }
}
