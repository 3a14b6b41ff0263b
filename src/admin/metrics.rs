//! The process's one metrics recorder, and the series by pool and by queue that each scrape adds to it.

use std::sync::atomic::{AtomicU64, Ordering};

use metrics_exporter_prometheus::{BuildError, PrometheusBuilder, PrometheusHandle};

use super::exposition::{Exposition, Labels};
use crate::amqp::QueueMetrics;
use crate::amqp::parking::DeadLetterStatus;
use crate::amqp::retry::Cause;
use crate::amqp::wire::text;
use crate::postgres::usage::Totals;
use crate::postgres::{ClusterReport, Gateway, PoolReport};
use crate::replica::Replica;

#[derive(Clone)]
pub struct Metrics(PrometheusHandle);

impl Metrics {
    pub fn install() -> Result<Self, BuildError> {
        PrometheusBuilder::new().install_recorder().map(Self)
    }

    /// With many pools and queues this takes long enough that it should not run on a worker.
    pub(super) fn render(&self, replica: &Replica) -> String {
        let mut out = Exposition::default();
        for cluster in replica.postgres().map(Gateway::pools).unwrap_or_default() {
            add_cluster(&mut out, &cluster);
        }
        for ((vhost, queue), metrics) in QueueMetrics::all() {
            add_queue(&mut out, &Labels::default().with("vhost", &text(&vhost)).with("queue", &text(&queue)), &metrics);
        }
        for queue in replica.dead_letter_queues() {
            add_dead_letter_queue(&mut out, &queue);
        }
        self.0.render() + &out.to_string()
    }
}

fn add_cluster(out: &mut Exposition, cluster: &ClusterReport) {
    let of_cluster = Labels::default().with("cluster", &cluster.name);
    out.histogram("riprap_postgres_wait_seconds", &of_cluster, &cluster.totals.waits);
    out.histogram("riprap_postgres_transaction_seconds", &of_cluster, &cluster.totals.holds);
    let labels = |database, user| of_cluster.with("database", database).with("user", user);
    let others = labels("", "");
    cluster.others.iter().for_each(|totals| add_totals(out, &others, totals));
    for pool in &cluster.pools {
        let Some(totals) = &pool.totals else {
            add_pool(out, &others, pool);
            continue;
        };
        let labels = labels(&pool.database, &pool.user);
        add_pool(out, &labels, pool);
        add_totals(out, &labels, totals);
    }
}

fn add_pool(out: &mut Exposition, labels: &Labels, pool: &PoolReport) {
    out.gauge("riprap_postgres_pool_clients", labels, pool.clients as f64);
    out.gauge("riprap_postgres_pool_waiters", labels, pool.counts.waiters as f64);
    out.gauge("riprap_postgres_pool_pinned_clients", labels, pool.pinned as f64);
    out.max_gauge("riprap_postgres_pool_longest_wait_seconds", labels, pool.longest_wait.as_secs_f64());
    for (state, count) in [("idle", pool.counts.idle), ("active", pool.counts.active)] {
        out.gauge("riprap_postgres_pool_server_connections", &labels.with("state", state), count as f64);
    }
    if let Some(cap) = pool.max_connections {
        out.gauge("riprap_postgres_pool_max_connections", labels, cap as f64);
    }
}

fn add_totals(out: &mut Exposition, labels: &Labels, Totals { usage, waits, .. }: &Totals) {
    out.histogram("riprap_postgres_pool_wait_seconds", labels, waits);
    out.counter("riprap_postgres_pool_timeouts_total", labels, usage.timeouts as f64);
    out.counter("riprap_postgres_pool_transactions_total", labels, usage.transactions as f64);
    out.counter("riprap_postgres_pool_transaction_seconds_total", labels, usage.transaction_time as f64 / 1e6);
    out.counter("riprap_postgres_pool_queries_total", labels, usage.queries as f64);
    out.counter("riprap_postgres_pool_query_seconds_total", labels, usage.query_time as f64 / 1e6);
    out.counter("riprap_postgres_pool_received_bytes_total", labels, usage.received_bytes as f64);
    out.counter("riprap_postgres_pool_sent_bytes_total", labels, usage.sent_bytes as f64);
}

fn add_queue(out: &mut Exposition, labels: &Labels, queue: &QueueMetrics) {
    let read = |count: &AtomicU64| count.load(Ordering::Relaxed) as f64;
    let causes = [Cause::Patient, Cause::Quick, Cause::Rejected, Cause::Crashed].map(Cause::name);
    out.gauge("riprap_amqp_queue_consumers", labels, read(&queue.consumers));
    out.gauge("riprap_amqp_queue_waiting_messages", labels, read(&queue.waiting));
    out.counter("riprap_amqp_queue_deliveries_total", labels, read(&queue.deliveries));
    out.counter("riprap_amqp_queue_parking_failures_total", labels, read(&queue.parking_failures));
    for (tier, count) in causes.iter().zip(&queue.retries) {
        out.counter("riprap_amqp_queue_retries_total", &labels.with("tier", tier), read(count));
    }
    for (reason, count) in causes.iter().zip(&queue.parked) {
        out.counter("riprap_amqp_queue_parked_total", &labels.with("reason", reason), read(count));
    }
}

fn add_dead_letter_queue(out: &mut Exposition, queue: &DeadLetterStatus) {
    let labels = Labels::default().with("vhost", &queue.vhost).with("queue", &queue.queue);
    let labels = labels.with("dead_letter_queue", &queue.name);
    out.gauge("riprap_amqp_dead_letter_messages", &labels, queue.depth.into());
    if let Some(age) = queue.age_seconds {
        out.max_gauge("riprap_amqp_dead_letter_age_seconds", &labels, age as f64);
    }
}
