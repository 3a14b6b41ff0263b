//! What a replica is doing, as `/status` shows it.

use std::time::Instant;

use serde::Serialize;

use super::Replica;
use crate::forward::{self, Forwarder};
use crate::health::{DependencyStatus, Moment};
use crate::recovery::{self, Sweeper};
use crate::{amqp, postgres};

#[derive(Serialize)]
pub struct Status {
    version: &'static str,
    now: Moment,
    started_at: Moment,
    state: State,
    paused_until: Option<Moment>,
    postgres: Option<postgres::Status>,
    amqp: Option<amqp::Status>,
    dependencies: Vec<DependencyStatus>,
    forwards: Vec<forward::Status>,
    sweeps: Vec<recovery::Status>,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum State {
    Serving,
    Paused,
    Stopping,
}

impl Replica {
    pub fn status(&self) -> Status {
        let paused_until = self.paused_until.borrow().map(Moment);
        Status {
            version: env!("CARGO_PKG_VERSION"),
            now: Moment(Instant::now()),
            started_at: Moment(self.started),
            state: match paused_until {
                _ if !self.is_ready() => State::Stopping,
                Some(_) => State::Paused,
                None => State::Serving,
            },
            paused_until,
            postgres: self.postgres.as_ref().map(postgres::Gateway::status),
            amqp: self.amqp.as_ref().map(amqp::Gateway::status),
            dependencies: self.health.dependencies(),
            forwards: self.forwarders.workers().iter().map(Forwarder::status).collect(),
            sweeps: self.sweepers.workers().iter().map(Sweeper::status).collect(),
        }
    }
}
