//! A cluster as `/status` shows it.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use serde::Serialize;

use super::Cluster;
use crate::config::{Address, Target};
use crate::health::{BreakerState, Moment};
use crate::resilience::Breaker;

#[derive(Serialize)]
pub struct Condition {
    name: String,
    servers: Vec<String>,
    target: &'static str,
    /// The server that was last chosen. None until a client has logged in.
    current: Option<SocketAddr>,
    breaker: BreakerState,
    since: Moment,
    opens_at: Option<Moment>,
    /// Why it is unreachable, while it is.
    last_error: Option<String>,
}

impl Cluster {
    /// Its breaker opens once an outage is older than `patience`.
    pub fn condition(&self, patience: Option<Duration>, now: Instant) -> Condition {
        let (outlook, view) = (self.outlook(), self.view.lock());
        let opens_at = outlook.opens_at(patience);
        let (breaker, since) = match outlook.breaker {
            Breaker::Up { since } => (BreakerState::Closed, since),
            Breaker::Down { since } if opens_at.is_some_and(|at| at <= now) => (BreakerState::Open, since),
            Breaker::Down { since } => (BreakerState::Holding, since),
        };
        Condition {
            name: self.name.clone(),
            servers: self.servers.iter().map(Address::to_string).collect(),
            target: if self.target == Target::Any { "any" } else { "primary" },
            current: view.choice.address(),
            breaker,
            since: Moment(since),
            opens_at: opens_at.map(Moment),
            last_error: outlook.breaker.is_down().then(|| view.last_failure.clone()),
        }
    }
}
