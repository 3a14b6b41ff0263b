//! Finds budgets that are each valid but work against each other.

use std::iter;
use std::time::Duration;

use humantime::format_duration;

use super::{Amqp, Postgres, Retries, Route, Settings, Tier};

/// What a stock Postgres has for ordinary users: `max_connections` less the superusers' reserve.
const STOCK_SERVER_CONNECTIONS: usize = 100 - 3;

/// What the operator knows and the settings do not say.
#[derive(Clone, Copy, Debug, Default)]
pub struct Deployment {
    pub client_timeout: Option<Duration>,
    pub replicas: Option<usize>,
}

impl Settings {
    pub fn advice(&self, deployment: Deployment) -> Vec<String> {
        let mut advice = Vec::new();
        if let Some(postgres) = &self.postgres {
            let routes = routes(postgres);
            advise(&mut advice, &routes, lock_timeout);
            advise(&mut advice, &routes, |route| client_timeout(route, deployment.client_timeout?));
            advise(&mut advice, &routes, |route| replicas(route, postgres.max_total_connections, deployment.replicas?));
        }
        if let Some(amqp) = &self.amqp {
            let queues = queues(amqp);
            advise(&mut advice, &queues, |retries| max_hold(&retries.patient, amqp.max_hold.get()?));
            advise(&mut advice, &queues, |retries| jitter("patient", &retries.patient));
            advise(&mut advice, &queues, |retries| jitter("quick", &retries.quick));
        }
        advice
    }
}

/// Applies `rule` to a section and its overrides, without repeating what they inherit.
fn advise<T>(advice: &mut Vec<String>, scopes: &[(String, T)], rule: impl Fn(&T) -> Option<String>) {
    let inherited = scopes.first().and_then(|(_, base)| rule(base));
    for (index, (key, scope)) in scopes.iter().enumerate() {
        let own = rule(scope).filter(|text| index == 0 || Some(text) != inherited.as_ref());
        advice.extend(own.map(|text| format!("{key}: {text}")));
    }
}

fn routes(postgres: &Postgres) -> Vec<(String, Route)> {
    let rules = (postgres.routes.iter().enumerate())
        .map(|(index, rule)| (format!("postgres.routes[{index}]"), rule.over(postgres)));
    iter::once(("postgres".to_owned(), postgres.unrouted())).chain(rules).collect()
}

fn queues(amqp: &Amqp) -> Vec<(String, &Retries)> {
    let rules = (amqp.queues.iter().enumerate()).map(|(index, rule)| (format!("amqp.queues[{index}]"), &rule.retries));
    iter::once(("amqp".to_owned(), &amqp.retries)).chain(rules).collect()
}

fn lock_timeout(route: &Route) -> Option<String> {
    (route.lock_timeout.get()? >= route.query_timeout.get()?).then(|| {
        format!(
            "lock_timeout ({}) is not under query_timeout ({}), so a wait for a lock is reported as a slow query; lower lock_timeout",
            route.lock_timeout, route.query_timeout
        )
    })
}

fn client_timeout(route: &Route, patience: Duration) -> Option<String> {
    let longest = || Some(route.connect_timeout.get()?.max(route.outage_timeout.get()?) + route.query_timeout.get()?);
    let wait = match longest() {
        Some(longest) if longest < patience => return None,
        Some(longest) => format!("up to {}", format_duration(longest)),
        None => "without limit".to_owned(),
    };
    Some(format!(
        "a statement can wait {wait} for a connection and its answer, but clients give up after {} and would miss the error that says what to retry; raise their timeout, or lower connect_timeout, outage_timeout or query_timeout",
        format_duration(patience)
    ))
}

fn replicas(route: &Route, max_total_connections: usize, replicas: usize) -> Option<String> {
    let (key, each, scope) = match max_total_connections {
        0 => ("max_connections", route.max_connections, " for each user and database"),
        total => ("max_total_connections", total, ""),
    };
    if each == 0 {
        return Some("nothing caps the connections to the server; set max_connections".to_owned());
    }
    let total = each.saturating_mul(replicas);
    (total >= STOCK_SERVER_CONNECTIONS).then(|| {
        format!(
            "{replicas} replicas can open {total} connections{scope}, and a stock Postgres has {STOCK_SERVER_CONNECTIONS} to give; lower {key}, unless the server allows more"
        )
    })
}

fn max_hold(patient: &Tier, max_hold: Duration) -> Option<String> {
    (patient.total() > max_hold).then(|| {
        format!(
            "the patient schedule ({}) is longer than max_hold ({}), so messages are parked before its end; lower its retries or raise max_hold",
            format_duration(patient.total()),
            format_duration(max_hold)
        )
    })
}

fn jitter(name: &str, tier: &Tier) -> Option<String> {
    (tier.jitter == 0.0 && tier.retries > 0).then(|| {
        format!(
            "the {name} schedule has no jitter, so messages that fail together return together; set its jitter to 0.2"
        )
    })
}
