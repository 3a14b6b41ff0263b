//! The gateway's part of `/status`.

use std::cmp::Reverse;
use std::time::Instant;

use serde::Serialize;

use super::client::GatewayState;
use super::stats::QueueStats;
use super::wire::text;
use crate::health::ServerStatus;

/// Queues with paused consumers or waiting messages are listed first.
const MAX_LISTED: usize = 200;

#[derive(Serialize)]
pub struct Status {
    clients: usize,
    max_clients: usize,
    resuming_clients: usize,
    servers: Vec<String>,
    current: Option<String>,
    #[serde(flatten)]
    status: ServerStatus,
    kept_bytes: u64,
    max_memory: u64,
    waiting: u64,
    parked: u64,
    queues: Vec<Queue>,
}

#[derive(Serialize)]
struct Queue {
    vhost: String,
    name: String,
    #[serde(flatten)]
    counts: QueueStats,
}

impl Status {
    pub(super) fn of(gateway: &GatewayState) -> Self {
        let (state, snapshot) = (gateway.shared.monitor.state(), gateway.shared.stats.snapshot());
        let opens_at = state.breaker.opens_at(gateway.control.borrow().outage_timeout);
        let mut queues = Vec::from_iter(&snapshot.queues);
        queues.sort_by_key(|(_, it)| Reverse((it.paused_consumers, it.waiting, it.parked)));
        let queues = queues.into_iter().take(MAX_LISTED).map(|((vhost, name), &counts)| Queue {
            vhost: text(vhost).into_owned(),
            name: text(name).into_owned(),
            counts,
        });
        Self {
            clients: gateway.permits.taken(),
            max_clients: gateway.permits.limit(),
            resuming_clients: gateway.shared.monitor.resuming(),
            servers: gateway.services.dialler.servers().iter().map(ToString::to_string).collect(),
            current: state.current.as_ref().map(ToString::to_string),
            status: gateway.shared.monitor.reachability().status(state.breaker, opens_at, Instant::now()),
            kept_bytes: gateway.shared.memory.used(),
            max_memory: gateway.shared.memory.limit(),
            waiting: snapshot.queues.values().map(|counts| counts.waiting).sum(),
            parked: snapshot.parked,
            queues: queues.collect(),
        }
    }
}
