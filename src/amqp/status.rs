//! What the gateway shows of itself in `/status`.

use std::cmp::Reverse;
use std::time::Instant;

use serde::Serialize;

use super::client::Shared;
use super::tally::Figures;
use super::wire::text;
use crate::health::{BreakerState, Moment};
use crate::resilience::Breaker;

/// Those with most to worry about are listed.
const MAX_LISTED: usize = 200;

#[derive(Serialize)]
pub struct Status {
    clients: usize,
    max_clients: usize,
    resuming_clients: usize,
    servers: Vec<String>,
    current: Option<String>,
    breaker: BreakerState,
    since: Moment,
    opens_at: Option<Moment>,
    last_error: Option<String>,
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
    figures: Figures,
}

impl Status {
    pub(super) fn of(shared: &Shared) -> Self {
        let (view, sheet) = (shared.commons.watch.view(), shared.commons.tally.sheet());
        let opens_at = view.breaker.opens_at(shared.orders.borrow().outage_timeout);
        let (breaker, since) = match view.breaker {
            Breaker::Up { since } => (BreakerState::Closed, since),
            Breaker::Down { since } if opens_at.is_some_and(|at| at <= Instant::now()) => (BreakerState::Open, since),
            Breaker::Down { since } => (BreakerState::Holding, since),
        };
        let mut queues = Vec::from_iter(&sheet.queues);
        queues.sort_by_key(|(_, it)| Reverse((it.paused_consumers, it.waiting, it.parked)));
        let queues = queues.into_iter().take(MAX_LISTED).map(|((vhost, name), &figures)| Queue {
            vhost: text(vhost).into_owned(),
            name: text(name).into_owned(),
            figures,
        });
        Self {
            clients: shared.seats.taken(),
            max_clients: shared.seats.limit(),
            resuming_clients: view.resuming,
            servers: shared.site.dialler.servers().iter().map(ToString::to_string).collect(),
            current: view.current.as_ref().map(ToString::to_string),
            breaker,
            since: Moment(since),
            opens_at: opens_at.map(Moment),
            last_error: view.last_error,
            kept_bytes: shared.commons.memory.used(),
            max_memory: shared.commons.memory.limit(),
            waiting: sheet.queues.values().map(|figures| figures.waiting).sum(),
            parked: sheet.parked,
            queues: queues.collect(),
        }
    }
}
