//! Restores a connection's topology on a channel of riprap's own.

use std::collections::BTreeSet;
use std::mem;
use std::time::{Duration, Instant};

use super::{Bound, Object, durability};
use crate::amqp::resume::numbers::Borrower;
use crate::amqp::resume::refusal::{Cause, Refusal};
use crate::amqp::resume::state::ConnectionState;
use crate::amqp::resume::steps::Steps;
use crate::amqp::wire::Method;
use crate::resilience::Backoff;

/// No other channel is open yet, so any number will do.
const FIRST_CHANNEL: u16 = 1;
/// Each failed bind is a line in the broker's log.
const LATE_BACKOFF: Backoff =
    Backoff { first: Duration::from_millis(100), max: Duration::from_secs(4), multiplier: 2.0, jitter: 0.2 };
/// RabbitMQ 4.2 closes the connection if the text of a refusal is too long and not ASCII. So after this many losses, all
/// objects are taken to be temporary: a binding too many is better than a lost message.
const MAX_CLASSIFICATIONS: u8 = 3;

pub struct Redeclare {
    channel: u16,
    phase: Phase,
    steps: Steps,
    paused_until: Option<Instant>,
    failures: u32,
}

enum Phase {
    /// Passive declares find out which of the durable objects are there.
    Checking { absent: BTreeSet<Object>, has_survivors: bool },
    /// Finds out which of the objects that others declared are temporary. Their owners may have declared them anew.
    Classifying { temporary: BTreeSet<Object> },
    /// The temporary objects and their bindings.
    Declaring,
    /// Bindings only, while the client's channels run. A refusal waits for the next round.
    Late,
}

impl Redeclare {
    /// Starts on a new connection.
    pub fn new(conn: &mut ConnectionState) -> Self {
        conn.topology.expect_losses(&conn.handshake.temporaries);
        let topology = &conn.topology;
        let checks = || topology.objects_to_check().map(Object::check);
        if checks().chain(topology.temporary_declares()).chain(topology.missing_binds()).next().is_none() {
            return Self::of(FIRST_CHANNEL, Phase::Declaring, Steps::default());
        }
        let phase = Phase::Checking { absent: BTreeSet::new(), has_survivors: false };
        Self::of(FIRST_CHANNEL, phase, [Method::CHANNEL_OPEN].into_iter().chain(checks()).collect())
    }

    fn of(channel: u16, phase: Phase, steps: Steps) -> Self {
        Self { channel, phase, steps, paused_until: None, failures: 0 }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.paused_until
    }

    /// Sends what is due. Returns whether all is done.
    pub fn advance(&mut self, conn: &mut ConnectionState, now: Instant) -> bool {
        if let (Phase::Checking { absent, has_survivors }, true) = (&self.phase, self.steps.is_empty()) {
            if let [first, others @ ..] = &conn.topology.remove_absent(absent, *has_survivors)[..] {
                let more = if others.is_empty() { String::new() } else { format!(" and {} more", others.len()) };
                conn.not_restored(&format!("a client's durable {first}{more}, which the broker no longer has"));
            }
            let mut temporary = conn.topology.undeclared_ends();
            if conn.topology.unfinished_classifications < MAX_CLASSIFICATIONS {
                conn.topology.unfinished_classifications += 1;
                mem::take(&mut temporary).iter().for_each(|end| durability::ask(end, &mut self.steps));
            }
            self.phase = Phase::Classifying { temporary };
        }
        if let (Phase::Classifying { temporary }, true) = (&self.phase, self.steps.is_empty()) {
            conn.topology.unfinished_classifications = 0;
            conn.topology.mark_missing(temporary);
            self.steps.extend(
                conn.topology.temporary_declares().chain(conn.topology.missing_binds()).chain([Method::CHANNEL_CLOSE]),
            );
            self.phase = Phase::Declaring;
        }
        self.paused_until.take_if(|until| *until <= now);
        if self.paused_until.is_none() {
            self.steps.send(self.channel, &mut conn.to_broker);
        }
        self.steps.is_empty()
    }

    pub fn receive(&mut self, reply: Method<'_>, conn: &mut ConnectionState, now: Instant) {
        if let Method::ChannelClose { code, text, .. } = reply {
            Method::ChannelCloseOk.write(self.channel, &mut conn.to_broker);
            return self.refused(Refusal::new(code, text), conn, now);
        }
        match (self.steps.on_reply(reply), &mut self.phase) {
            (Some(step), Phase::Checking { has_survivors, .. }) => *has_survivors |= step.get() != Method::CHANNEL_OPEN,
            (Some(step), _) => conn.topology.set_binding(step.get(), Bound),
            (None, _) => {}
        }
    }

    fn refused(&mut self, refusal: Refusal, conn: &mut ConnectionState, now: Instant) {
        match (&mut self.phase, self.steps.current().and_then(Object::bound_by)) {
            (Phase::Checking { absent, has_survivors }, _) => {
                let object = self.steps.skip().and_then(|step| Object::declared_by(step.get()));
                *has_survivors |= !refusal.is_missing();
                absent.extend(object.filter(|_| refusal.is_missing()));
            }
            (Phase::Classifying { temporary }, _) => {
                let Some(step) = self.steps.skip() else { return };
                durability::correct(step.get(), &refusal, &mut self.steps);
                temporary.extend(Object::declared_by(step.get()).filter(|_| durability::shows_temporary(&refusal)));
            }
            (_, Some((source, destination))) if refusal.is_missing() => {
                let missing = if refusal.lacks(&source) { source } else { destination };
                let may_retry = !matches!(self.phase, Phase::Late) || self.failures == 0;
                if let Some(declare) = conn.topology.temporary_declare(&missing).filter(|_| may_retry) {
                    // It has just been auto-deleted, with the old connection's last binding or consumer.
                    self.steps.retry_after(declare);
                    self.paused_until = Some(conn.retry_at(&mut self.failures, now));
                    return conn.report(refusal);
                }
                self.steps.skip();
                // Spare the broker the other binds that must fail too.
                self.steps
                    .retain(|step| Object::bound_by(step).is_none_or(|(from, to)| from != missing && to != missing));
            }
            (Phase::Late, Some(_)) => drop(self.steps.skip()),
            _ => {
                conn.report(refusal);
                self.steps.retry();
                self.paused_until = Some(conn.retry_at(&mut self.failures, now));
            }
        }
    }
}

/// Retries the bindings whose exchange or queue was missing. Its owner may not have reconnected yet.
pub struct LateBindings {
    until: Instant,
    rounds: u32,
    state: LateState,
}

enum LateState {
    Waiting { until: Instant },
    Binding(Redeclare),
}

impl LateBindings {
    /// `None` if no binding is missing.
    pub fn new(until: Instant, conn: &ConnectionState, now: Instant) -> Option<Self> {
        let state = LateState::Waiting { until: now + LATE_BACKOFF.first };
        conn.topology.missing_binds().next().map(|_| Self { until, rounds: 0, state })
    }

    pub fn deadline(&self) -> Option<Instant> {
        match &self.state {
            LateState::Waiting { until } => Some(*until),
            LateState::Binding(round) => round.deadline(),
        }
    }

    pub fn receive(&mut self, reply: Method<'_>, conn: &mut ConnectionState, now: Instant) {
        if let LateState::Binding(round) = &mut self.state {
            round.receive(reply, conn, now);
        }
    }

    /// Returns whether all is done or given up.
    pub fn advance(&mut self, conn: &mut ConnectionState, now: Instant) -> bool {
        if let LateState::Waiting { until } = self.state {
            if now < until {
                return false;
            }
            if let Some(channel) = conn.numbers.borrow(Borrower::Topology, conn.handshake.channel_max) {
                let steps = [Method::CHANNEL_OPEN]
                    .into_iter()
                    .chain(conn.topology.missing_binds())
                    .chain([Method::CHANNEL_CLOSE])
                    .collect();
                self.state = LateState::Binding(Redeclare::of(channel, Phase::Late, steps));
            }
        }
        if let LateState::Binding(round) = &mut self.state {
            if !round.advance(conn, now) {
                return false;
            }
            conn.numbers.give_back(round.channel);
        }
        let Some((source, destination)) = conn.topology.missing_binds().find_map(Object::bound_by) else {
            return true;
        };
        if now < self.until {
            self.rounds = self.rounds.saturating_add(1);
            let until = now + LATE_BACKOFF.pause(self.rounds, &mut conn.rng);
            self.state = LateState::Waiting { until: until.min(self.until) };
            return false;
        }
        let binding = format!("a client's binding of {destination} to {source}, one of which the broker no longer has");
        if conn.topology.was_emptied {
            conn.report(Refusal { cause: Cause::Final, why: format!("the broker came back without {source}") });
        }
        conn.not_restored(&binding);
        conn.topology.forget_missing_bindings();
        true
    }
}
