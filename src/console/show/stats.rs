//! `SHOW STATS`, and the three commands that show parts or sums of it.

use std::collections::BTreeMap;
use std::iter::once;

use crate::console::table::Kind::{Numeric, Text};
use crate::console::table::{Column, Row, row};
use crate::postgres::usage::{Usage, micros};
use crate::postgres::{ClusterReport, DatabaseUsage};

pub const SUMS: [Column; 2] = [("name", Text), ("value", Numeric)];

/// What PgBouncer calls each figure: as a total and as an average in `SHOW STATS`, in `SHOW STATS_TOTALS`, in
/// `SHOW STATS_AVERAGES`, and after `total_` and `avg_` in `SHOW TOTALS`.
#[rustfmt::skip]
const NAMES: [[&str; 5]; 11] = [
    ["total_server_assignment_count", "avg_server_assignment_count", "server_assignment_count", "server_assignment_count", "server_assignment_count"],
    ["total_xact_count", "avg_xact_count", "xact_count", "xact_count", "xact_count"],
    ["total_query_count", "avg_query_count", "query_count", "query_count", "query_count"],
    ["total_received", "avg_recv", "bytes_received", "bytes_received", "client_bytes"],
    ["total_sent", "avg_sent", "bytes_sent", "bytes_sent", "server_bytes"],
    ["total_xact_time", "avg_xact_time", "xact_time", "xact_time", "xact_time"],
    ["total_query_time", "avg_query_time", "query_time", "query_time", "query_time"],
    ["total_wait_time", "avg_wait_time", "wait_time", "wait_time", "wait_time"],
    ["total_client_parse_count", "avg_client_parse_count", "client_parse_count", "avg_client_parse_count", "ps_client_parse_count"],
    ["total_server_parse_count", "avg_server_parse_count", "server_parse_count", "avg_server_parse_count", "ps_server_parse_count"],
    ["total_bind_count", "avg_bind_count", "bind_count", "avg_bind_count", "ps_bind_count"],
];

/// `total_requests` is what PgBouncer called `total_query_count` before 1.8. Debian's exporter needs it.
pub fn stats_columns() -> Vec<Column> {
    let (totals, averages) = (NAMES.map(|[total, ..]| total), NAMES.map(|[_, average, ..]| average));
    columns(totals.into_iter().chain(averages).chain(["total_requests"]))
}

pub fn totals_columns() -> Vec<Column> {
    columns(NAMES.map(|[_, _, total, ..]| total))
}

pub fn averages_columns() -> Vec<Column> {
    columns(NAMES.map(|[.., average, _]| average))
}

pub fn stats(clusters: &[ClusterReport]) -> Vec<Row> {
    rows(clusters, |usage| [&figures(usage.total)[..], &recent_averages(usage), &[usage.total.queries]].concat())
}

pub fn totals(clusters: &[ClusterReport]) -> Vec<Row> {
    rows(clusters, |usage| figures(usage.total).into())
}

pub fn averages(clusters: &[ClusterReport]) -> Vec<Row> {
    rows(clusters, |usage| recent_averages(usage).into())
}

pub fn sums(clusters: &[ClusterReport]) -> Vec<Row> {
    let all = clusters.iter().flat_map(|cluster| &cluster.databases);
    let sum = all.fold(DatabaseUsage::default(), |sum, (_, usage)| merge(sum, usage));
    let named = |prefix: &'static str, figures: [u64; 11]| {
        NAMES.into_iter().zip(figures).map(move |([.., name], figure)| row![format!("{prefix}_{name}"), figure])
    };
    named("total", figures(sum.total)).chain(named("avg", recent_averages(sum))).collect()
}

fn columns(names: impl IntoIterator<Item = &'static str>) -> Vec<Column> {
    once(("database", Text)).chain(names.into_iter().map(|name| (name, Numeric))).collect()
}

/// Several clusters may have a database of the same name.
fn rows(clusters: &[ClusterReport], figures: impl Fn(DatabaseUsage) -> Vec<u64>) -> Vec<Row> {
    let mut databases = BTreeMap::new();
    for (name, usage) in clusters.iter().flat_map(|cluster| &cluster.databases) {
        databases.entry(name.as_str()).and_modify(|sum| *sum = merge(*sum, usage)).or_insert(*usage);
    }
    let row = |(name, usage): (&str, _)| once(name.into()).chain(figures(usage).into_iter().map(Into::into)).collect();
    databases.into_iter().map(row).collect()
}

/// Their periods began at different times, so the shorter one is scaled up to the longer.
fn merge(one: DatabaseUsage, other: &DatabaseUsage) -> DatabaseUsage {
    let (mut total, span) = (one.total, one.span.max(other.span));
    let scaled = |usage: &DatabaseUsage| usage.recent.scaled(span.div_duration_f64(usage.span));
    let mut recent = scaled(&one);
    total += other.total;
    recent += scaled(other);
    DatabaseUsage { total, recent, span }
}

/// In the order of [`NAMES`].
fn figures(usage: Usage) -> [u64; 11] {
    [
        usage.checkouts,
        usage.transactions,
        usage.queries,
        usage.received_bytes,
        usage.sent_bytes,
        usage.transaction_time,
        usage.query_time,
        usage.wait_time,
        usage.client_parses,
        usage.server_parses,
        usage.binds,
    ]
}

/// Counts are by the second, and times by the transaction, query or checkout.
fn recent_averages(DatabaseUsage { recent, span, .. }: DatabaseUsage) -> [u64; 11] {
    let mean = |time: u64, count| time.checked_div(count).unwrap_or(0);
    figures(Usage {
        transaction_time: mean(recent.transaction_time, recent.transactions),
        query_time: mean(recent.query_time, recent.queries),
        wait_time: mean(recent.wait_time, recent.checkouts),
        ..recent.scaled(1e6 / micros(span).max(1) as f64)
    })
}
