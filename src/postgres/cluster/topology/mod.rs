//! Decides, without I/O, which servers may serve the readers of a `standby` or `prefer-standby` route.
//!
//! It learns from rounds, each of which logs in to every server at once.

mod server;
#[cfg(test)]
mod tests;

use std::time::{Duration, Instant};

pub use server::StandbyStatus;
use server::{Evidence, Server};

use super::choice::{Change, Choice, Identity};
use super::position::Position;
use super::wal_history::WalHistory;
use crate::net::ServerAddress;

/// Rounds are half of `max_lag` apart, within these limits.
const MIN_INTERVAL: Duration = Duration::from_millis(250);
const MAX_INTERVAL: Duration = Duration::from_secs(2);
/// How long a round waits for the other servers, once one has answered.
pub(super) const PATIENCE: Duration = Duration::from_secs(1);
/// One address may lead to ever new servers. Those that were seen longest ago are forgotten.
const MAX_SERVERS: usize = 64;

pub(super) struct Topology {
    max_lag: Option<Duration>,
    falls_back: bool,
    /// In the order of the setting `servers`.
    servers: Vec<Server>,
    primary: Choice,
    primary_seen: Option<PrimarySeen>,
    history: WalHistory,
    last_round: Option<Instant>,
}

struct PrimarySeen {
    at: Instant,
    system: Box<[u8]>,
    /// Nothing had committed since the round before.
    was_idle: bool,
}

pub(super) struct Round {
    pub began: Instant,
    pub ended: Instant,
    pub sightings: Vec<Sighting>,
    pub misses: Vec<Miss>,
}

/// A server that let riprap in.
pub(super) struct Sighting {
    pub identity: Identity,
    pub is_standby: bool,
    /// `None` if the server does not tell.
    pub position: Option<Position>,
}

/// An address that did not.
pub(super) struct Miss {
    pub place: (usize, ServerAddress),
    pub cause: Cause,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Cause {
    /// It is up, and refused this login.
    Refused,
    /// Nothing listens there, or the server says that it is starting or stopping.
    Stopped,
    Unreachable,
}

impl Topology {
    pub fn new(max_lag: Option<Duration>, falls_back: bool) -> Self {
        let (servers, primary, primary_seen, history, last_round) = Default::default();
        Self { max_lag, falls_back, servers, primary, primary_seen, history, last_round }
    }

    pub fn interval(&self) -> Duration {
        self.max_lag.map_or(MAX_INTERVAL, |max_lag| (max_lag / 2).clamp(MIN_INTERVAL, MAX_INTERVAL))
    }

    /// Whether a new connection can go by the last round.
    pub fn is_current(&self, now: Instant) -> bool {
        self.last_round.is_some_and(|at| self.is_recent(at, now))
    }

    fn is_recent(&self, at: Instant, now: Instant) -> bool {
        now <= at + self.interval() + PATIENCE
    }

    pub fn update(&mut self, round: &Round) {
        let Round { began, sightings, misses, .. } = round;
        // A client's wrong password says nothing about the servers.
        if !sightings.is_empty() {
            self.last_round = self.last_round.max(Some(*began));
            self.servers.iter_mut().for_each(|server| server.asked(*began));
        }
        misses.iter().for_each(|miss| self.missed(miss, *began));
        let is_news = |it: &&Sighting| self.find(&it.identity).is_none_or(|known| known.seen_at() <= *began);
        let sightings: Vec<_> = sightings.iter().filter(is_news).collect();
        match self.choose_primary(&sightings, *began) {
            Some((primary, position)) => self.read_primary(primary, position, *began),
            None => self.read_standbys(&sightings, *began),
        }
        for sighting in sightings {
            self.sighted(sighting, round);
        }
        self.servers.sort_by_key(Server::place);
    }

    pub fn missed(&mut self, miss: &Miss, began: Instant) {
        self.servers.iter_mut().filter(|it| it.place() == miss.place).for_each(|it| it.missed(miss.cause, began));
    }

    /// As for the target `primary`, a server on an older timeline is none, unless it is a restored backup.
    fn choose_primary<'a>(&mut self, sightings: &[&'a Sighting], now: Instant) -> Option<(&'a Identity, &'a Position)> {
        let writable: Vec<_> = sightings.iter().copied().filter(|it| !it.is_standby).collect();
        let primary = match self.primary.best(writable.iter().map(|it| &it.identity)) {
            Some(best) => *writable.get(best)?,
            None => {
                let index = self.primary.place()?.0;
                let older = writable.iter().copied().find(|it| it.identity.index == index)?;
                self.primary.is_restored(Some(&older.identity), now).then_some(older)?
            }
        };
        let change = self.primary.adopt(&primary.identity);
        let position = primary.position.as_ref()?;
        if change != Change::None {
            self.servers.iter_mut().for_each(Server::forget_divergence);
        }
        if self.primary_seen.as_ref().is_some_and(|seen| !position.is_of_system(&seen.system)) {
            self.history = WalHistory::default();
        } else if change != Change::None {
            self.history.rewind(position.lsn);
        }
        Some((&primary.identity, position))
    }

    /// WAL without a commit changes nothing that a reader could see, so no standby is late for lacking it.
    fn read_primary(&mut self, primary: &Identity, position: &Position, at: Instant) {
        let is_idle = self.find(primary).and_then(Server::position).is_some_and(|it| it.snapshot == position.snapshot);
        // An asynchronous commit is flushed a moment after it shows.
        let was_idle = self.primary_seen.as_ref().is_none_or(|seen| seen.was_idle);
        let unchanged = self.history.end().filter(|_| is_idle && was_idle && self.history.is_exact());
        self.history.add(unchanged.unwrap_or(position.lsn), at);
        if unchanged.is_none() {
            self.servers.iter_mut().for_each(|server| server.compare_with_primary(position.lsn, at));
        }
        self.primary_seen = Some(PrimarySeen { at, system: position.system.clone(), was_idle: is_idle });
    }

    /// Without the primary's word, the WAL ends where the standbys have it: if one still streams, or if the primary has
    /// stopped.
    fn read_standbys(&mut self, sightings: &[&Sighting], at: Instant) {
        if self.primary_seen.as_ref().is_some_and(|seen| self.is_recent(seen.at, at)) {
            return;
        }
        let has_stopped = self.primary.identity().and_then(|it| self.find(it)).is_some_and(Server::has_stopped);
        let received = |sighting: &&Sighting| {
            let position = sighting.position.as_ref().filter(|_| sighting.is_standby)?;
            let known = self.find(&sighting.identity);
            // A receiver that the primary turns away lives for a moment, again and again.
            let before = known.filter(|it| self.is_recent(it.seen_at(), at)).and_then(Server::position);
            let streams = position.receiver.is_some() && before.is_none_or(|it| it.receiver == position.receiver);
            let is_copy = self.is_copy(position) && !known.is_some_and(Server::has_diverged);
            (is_copy && (streams || has_stopped)).then_some(position.received.max(position.lsn))
        };
        if let Some(end) = sightings.iter().filter_map(received).max() {
            self.history.add(end, at);
        }
    }

    fn is_copy(&self, position: &Position) -> bool {
        self.primary_seen.as_ref().is_none_or(|seen| position.is_of_system(&seen.system))
    }

    fn sighted(&mut self, sighting: &Sighting, round: &Round) {
        let at = round.began;
        let evidence = sighting.position.as_ref().filter(|it| self.is_copy(it)).map(|position| {
            let incomplete_since = self.history.incomplete_since(position);
            let is_caught_up = |until: Instant| incomplete_since.is_none() && self.is_recent(until, at);
            let until = self.history.complete_until(position).map(|until| if is_caught_up(until) { at } else { until });
            Evidence { complete_until: until, incomplete_since }
        });
        self.servers.iter_mut().for_each(|server| server.note_neighbour(&sighting.identity));
        if self.find(&sighting.identity).is_none() {
            self.make_room();
            self.servers.push(Server::new(sighting.identity.clone(), at));
        }
        let server = self.servers.iter_mut().find(|it| it.identity().is_same_server(&sighting.identity));
        server.into_iter().for_each(|server| server.sighted(sighting, evidence, round));
    }

    fn make_room(&mut self) {
        let oldest = self.servers.iter().map(Server::seen_at).min().filter(|_| self.servers.len() >= MAX_SERVERS);
        self.servers.retain(|server| Some(server.seen_at()) != oldest);
    }

    fn find(&self, identity: &Identity) -> Option<&Server> {
        self.servers.iter().find(|server| server.identity().is_same_server(identity))
    }

    /// The servers that new connections go to: the fresh standbys, or else the primary if the route falls back.
    pub fn targets(&self, now: Instant) -> Vec<&Identity> {
        let present = self.servers.iter().filter(|server| server.is_present());
        let is_fresh = |it: &&Server| it.is_standby() && it.objection(self.max_lag, now).is_none();
        let standbys: Vec<_> = present.clone().filter(is_fresh).map(Server::identity).collect();
        if !standbys.is_empty() || !self.falls_back {
            return standbys;
        }
        present.filter(|it| !it.is_standby() && self.is_primary(it.identity())).map(Server::identity).collect()
    }

    /// Whether a connection may serve readers, that found `identity` in this role.
    pub fn allows(&self, identity: &Identity, is_standby: bool, now: Instant) -> bool {
        self.find(identity).is_some_and(|server| match (is_standby, server.is_standby()) {
            (true, true) => server.objection(self.max_lag, now).is_none(),
            (false, false) => self.targets(now).iter().any(|target| target.is_same_server(identity)),
            _ => false,
        })
    }

    pub fn is_primary(&self, identity: &Identity) -> bool {
        self.primary.is_current(identity)
    }

    /// Whether another server is the primary.
    pub fn is_deposed(&self, identity: &Identity) -> bool {
        self.primary.identity().is_some_and(|primary| !primary.is_same_server(identity))
    }

    pub fn last_round(&self) -> Option<Instant> {
        self.last_round
    }

    /// Whether the server still answers at its address, with no restart since.
    pub fn is_present(&self, identity: &Identity) -> bool {
        self.find(identity).is_some_and(Server::is_present)
    }

    /// Why a server that let riprap in is not used.
    pub fn objection(&self, identity: &Identity, now: Instant) -> String {
        match self.find(identity) {
            Some(server) if server.is_standby() => server.objection(self.max_lag, now).unwrap_or_default(),
            _ if self.falls_back => "it is writable, but another server was promoted in its place".into(),
            _ => "it is not a standby".into(),
        }
    }

    /// As of each standby's latest round.
    pub fn standbys(&self) -> Vec<StandbyStatus> {
        self.servers.iter().filter_map(|server| server.status(self.max_lag)).collect()
    }
}
