//! Holding new work while a server is restarted, for a limited time.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::Serialize;
use tokio::sync::watch;

use crate::config::Timeout;
use crate::health::{EventKind, Health, Paused, Timestamp};
use crate::net::until;
use crate::postgres::Gateway;

const MAX_DATABASES: usize = 1000;

#[derive(Debug, thiserror::Error)]
pub enum PauseError {
    #[error(
        "the pause ended before the servers were quiet, and riprap is serving again; \
         end the transactions that are still open, or pause for longer"
    )]
    StillBusy,
    #[error(
        "the pause ended while the riprap that this one took over from was still running, and its clients are not \
         paused; wait until it has exited, or send it SIGTERM"
    )]
    PredecessorRunning,
    #[error("{MAX_DATABASES} databases are paused already; pause them all instead")]
    TooMany,
}

/// When each pause ends, by its database. `None` is the pause of everything.
type Ends = BTreeMap<Option<String>, Instant>;

pub struct Pause {
    ends: watch::Sender<Ends>,
    health: Arc<Health>,
    postgres: Option<Gateway>,
}

#[derive(Serialize)]
pub struct PausedDatabase {
    database: String,
    paused_until: Timestamp,
}

impl Pause {
    pub fn new(health: Arc<Health>, postgres: Option<Gateway>) -> Arc<Self> {
        Arc::new(Self { ends: watch::Sender::default(), health, postgres })
    }

    /// Of the pause of everything.
    pub fn end(&self) -> Option<Instant> {
        self.ends.borrow().get(&None).copied()
    }

    pub fn databases(&self) -> Vec<PausedDatabase> {
        let paused = |(database, end): (&Option<String>, &Instant)| {
            Some(PausedDatabase { database: database.clone()?, paused_until: Timestamp(*end) })
        };
        self.ends.borrow().iter().filter_map(paused).collect()
    }

    /// Pauses `database`, or else everything, for `span`. Fails if the pause ends before `quiet` does.
    pub async fn begin(
        &self,
        database: Option<&str>,
        span: Duration,
        quiet: impl Future<Output = ()>,
    ) -> Result<(), PauseError> {
        let key = database.map(str::to_owned);
        let has_begun = self.ends.send_if_modified(|ends| {
            let has_room = key.is_none() || ends.contains_key(&key) || ends.len() < MAX_DATABASES;
            if has_room {
                ends.insert(key.clone(), Instant::now() + span);
                self.publish(ends);
                self.raise(database, "paused", &format!(" for at most {}", Timeout::from(span)));
            }
            has_room
        });
        let mut ends = self.ends.subscribe();
        tokio::select! {
            biased;
            _ = ends.wait_for(|ends| !ends.contains_key(&key)) => {
                Err(if has_begun { PauseError::StillBusy } else { PauseError::TooMany })
            }
            () = quiet => Ok(()),
        }
    }

    /// Ends the pause of `database`, or else every pause.
    pub fn resume(&self, database: Option<&str>) {
        self.end_if(|paused, _| database.is_none() || paused == database, "");
    }

    pub async fn expire(self: Arc<Self>) -> Infallible {
        set_gauges(&Paused::default());
        let mut ends = self.ends.subscribe();
        loop {
            let first = ends.borrow_and_update().values().min().copied();
            if until(first, ends.changed()).await.is_none() {
                self.end_if(|_, end| end <= Instant::now(), ", because the pause ran out");
            }
        }
    }

    fn end_if(&self, is_due: impl Fn(Option<&str>, Instant) -> bool, why: &str) {
        self.ends.send_if_modified(|ends| {
            let ended: Vec<_> = ends.extract_if(.., |database, end| is_due(database.as_deref(), *end)).collect();
            if !ended.is_empty() {
                self.publish(ends);
            }
            ended.iter().for_each(|(database, _)| self.raise(database.as_deref(), "resumed", why));
            !ended.is_empty()
        });
    }

    /// Called with `ends` locked, so that every part hears of pauses in the same order.
    fn publish(&self, ends: &Ends) {
        let databases = ends.keys().flatten().map(|database| database.as_bytes().into()).collect();
        let paused = Paused { all: ends.contains_key(&None), databases };
        self.health.set_paused(paused.clone(), Instant::now());
        self.postgres.iter().for_each(|gateway| gateway.set_paused(&paused));
        set_gauges(&paused);
    }

    fn raise(&self, database: Option<&str>, act: &str, rest: &str) {
        let database = database.map(|database| format!(" database {database:?}")).unwrap_or_default();
        self.health.raise(EventKind::Maintenance, "riprap", format!("{act}{database}{rest}"));
    }
}

fn set_gauges(paused: &Paused) {
    metrics::gauge!("riprap_paused").set(u8::from(paused.all));
    metrics::gauge!("riprap_paused_databases").set(paused.databases.len() as f64);
}
