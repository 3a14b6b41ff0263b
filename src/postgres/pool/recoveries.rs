//! Counts how the recoveries of a cluster's lost transactions ended, for the metrics, the events and the status.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use metrics::counter;
use parking_lot::Mutex;
use serde::Serialize;

use super::Pool;
use crate::health::{EventKind, Timestamp};
use crate::postgres::continuity::Outcome;

/// An outage is over once no transaction has been looked up, recovered or given up for this long.
const QUIET: Duration = Duration::from_secs(5);
/// One event sums up the outcomes of this long.
const EVENT_DELAY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Recoveries(Mutex<State>);

#[derive(Default)]
struct State {
    looking_up: usize,
    /// When the outage began, and when something last happened in it.
    outage: Option<(Instant, Instant)>,
    last_outage: Option<LastOutage>,
    /// `None` unless an event is due.
    unreported: Option<Tally>,
}

#[derive(Clone, Serialize)]
pub(super) struct LastOutage {
    at: Timestamp,
    #[serde(flatten)]
    tally: Tally,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
struct Tally {
    committed: u64,
    replayed: u64,
    lost: u64,
    unknown: u64,
    /// Of those that are lost or unknown.
    reasons: BTreeMap<&'static str, u64>,
}

pub(super) struct LookingUp<'a>(&'a Recoveries);

impl Pool {
    /// Counts how the recovery of a lost transaction ended.
    pub fn recovered(&self, outcome: Outcome) {
        let (name, reason) = match outcome {
            Outcome::Committed => ("committed", "none"),
            Outcome::Replayed => ("replayed", "none"),
            Outcome::Lost(why) => ("lost", why.name()),
            Outcome::Unknown(why) => ("unknown", why.name()),
        };
        let cluster = self.pools.cluster.monitor.name.clone();
        counter!("riprap_postgres_recoveries_total", "cluster" => cluster, "outcome" => name, "reason" => reason)
            .increment(1);
        if self.pools.recoveries.0.lock().count(outcome, Instant::now()) {
            let pools = self.pools.clone();
            tokio::spawn(async move {
                tokio::time::sleep(EVENT_DELAY).await;
                let tally = pools.recoveries.0.lock().unreported.take().unwrap_or_default();
                tally.events().for_each(|(kind, message)| pools.cluster.monitor.raise(kind, message));
            });
        }
    }
}

impl Recoveries {
    /// The outage lasts at least until the guard is dropped.
    pub fn begin_look_up(&self) -> LookingUp<'_> {
        self.0.lock().begin_look_up(Instant::now());
        LookingUp(self)
    }

    pub fn last_outage(&self) -> Option<LastOutage> {
        self.0.lock().last_outage.clone()
    }
}

impl Drop for LookingUp<'_> {
    fn drop(&mut self) {
        self.0.0.lock().end_look_up(Instant::now());
    }
}

impl State {
    fn begin_look_up(&mut self, now: Instant) {
        self.extend_outage(now);
        self.looking_up += 1;
    }

    fn end_look_up(&mut self, now: Instant) {
        self.extend_outage(now);
        self.looking_up -= 1;
    }

    /// Says whether this outcome makes an event due.
    fn count(&mut self, outcome: Outcome, now: Instant) -> bool {
        let began = self.extend_outage(now);
        self.last_outage.take_if(|last| last.at.0 != began);
        let last = self.last_outage.get_or_insert(LastOutage { at: Timestamp(began), tally: Tally::default() });
        last.tally.add(outcome);
        let is_first = self.unreported.is_none();
        self.unreported.get_or_insert_default().add(outcome);
        is_first
    }

    /// Says when the outage began.
    fn extend_outage(&mut self, now: Instant) -> Instant {
        let lasting = self.outage.filter(|(_, latest)| self.looking_up > 0 || now < *latest + QUIET);
        self.outage.insert((lasting.map_or(now, |(began, _)| began), now)).0
    }
}

impl Tally {
    fn add(&mut self, outcome: Outcome) {
        *match outcome {
            Outcome::Committed => &mut self.committed,
            Outcome::Replayed => &mut self.replayed,
            Outcome::Lost(_) => &mut self.lost,
            Outcome::Unknown(_) => &mut self.unknown,
        } += 1;
        if let Outcome::Lost(why) | Outcome::Unknown(why) = outcome {
            *self.reasons.entry(why.name()).or_default() += 1;
        }
    }

    fn events(&self) -> impl Iterator<Item = (EventKind, String)> + use<> {
        let Self { committed, replayed, lost, unknown, reasons } = self;
        let reasons = reasons.iter().map(|(reason, count)| format!("{reason}: {count}")).collect::<Vec<_>>().join(", ");
        let recovered = format!("{committed} had committed, {replayed} replayed");
        let failed = format!("{lost} rolled back, {unknown} of unknown outcome ({reasons})");
        let recovered = (committed + replayed > 0).then_some((EventKind::TransactionsRecovered, recovered));
        recovered.into_iter().chain((lost + unknown > 0).then_some((EventKind::TransactionsLost, failed)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::postgres::continuity::Hindrance;

    #[test]
    fn an_outage_lasts_through_its_look_ups_and_the_next_starts_from_zero() {
        let (mut state, start) = (State::default(), Instant::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        let counts = |state: &State| state.last_outage.as_ref().map(|it| (it.at.0, it.tally.replayed, it.tally.lost));
        state.count(Outcome::Lost(Hindrance::Pinned), at(0));
        state.begin_look_up(at(0));
        state.end_look_up(at(18));
        state.count(Outcome::Replayed, at(19));
        assert_eq!(counts(&state), Some((at(0), 1, 1)));

        state.begin_look_up(at(30));
        assert_eq!(counts(&state), Some((at(0), 1, 1)), "nothing is known of the next outage yet");
        state.end_look_up(at(40));
        state.count(Outcome::Replayed, at(40));
        assert_eq!(counts(&state), Some((at(30), 1, 0)));
    }

    #[test]
    fn a_flood_of_outcomes_makes_one_event_of_each_kind() {
        let (mut state, now) = (State::default(), Instant::now());
        let outcomes = [Outcome::Committed, Outcome::Replayed, Outcome::Replayed, Outcome::Lost(Hindrance::Lock)];
        assert_eq!(outcomes.repeat(50).into_iter().filter(|outcome| state.count(*outcome, now)).count(), 1);
        assert_eq!(
            Vec::from_iter(state.unreported.unwrap().events().map(|(_, message)| message)),
            ["50 had committed, 100 replayed", "50 rolled back, 0 of unknown outcome (lock: 50)"]
        );
    }
}
