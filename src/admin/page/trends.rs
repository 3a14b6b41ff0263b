//! The last quarter of an hour in a few numbers, so that the page's charts show what led up to now.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::Json;
use axum::extract::{Query, State};
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::{Value, json};

use super::After;
use crate::admin::json::{clusters, items, pools, sum};
use crate::replica::Replica;

const INTERVAL: Duration = Duration::from_secs(2);
const SAMPLES: usize = 450;

#[derive(Clone, Default)]
pub struct Trends(Arc<Mutex<VecDeque<Sample>>>);

#[derive(Clone, Serialize)]
pub struct Sample {
    /// Milliseconds since 1970.
    at: u64,
    is_down: bool,
    clients: u64,
    active: u64,
    waiters: u64,
    waiting: u64,
    parked: u64,
}

impl Trends {
    pub async fn keep_sampling(&self, replica: &Replica) -> Infallible {
        loop {
            self.add(Sample::of(&json!(replica.status())));
            tokio::time::sleep(INTERVAL).await;
        }
    }

    fn add(&self, sample: Sample) {
        let mut samples = self.0.lock();
        if samples.len() == SAMPLES {
            samples.pop_front();
        }
        samples.push_back(sample);
    }
}

impl Sample {
    fn of(status: &Value) -> Self {
        let (postgres, amqp) = (&status["postgres"], &status["amqp"]);
        let consumers = || items(&status["forwards"]).chain([amqp]);
        let mut servers = clusters(status).chain([amqp]).chain(items(&status["dependencies"]));
        Self {
            at: SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_millis() as u64),
            is_down: servers.any(|it| it["breaker"].as_str().is_some_and(|breaker| breaker != "closed")),
            clients: sum([postgres, amqp].into_iter(), "clients"),
            active: sum(pools(status), "active"),
            waiters: sum(pools(status), "waiters"),
            waiting: sum(consumers(), "waiting"),
            parked: sum(items(&status["dead_letter_queues"]), "depth"),
        }
    }
}

pub async fn trends(State(trends): State<Trends>, Query(query): Query<After>) -> Json<Vec<Sample>> {
    Json(trends.0.lock().iter().filter(|sample| sample.at > query.after).cloned().collect())
}
