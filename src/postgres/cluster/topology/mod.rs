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
use crate::config::Timeout;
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
    writers: Writers,
    primary_seen: Option<PrimarySeen>,
    history: WalHistory,
    last_round: Option<Instant>,
}

/// Where commits have been seen since the primary took over.
#[derive(Default)]
enum Writers {
    #[default]
    Unknown,
    /// Only on a former primary, as when a standby is promoted by mistake. Lag is then measured against that server.
    OnFormerPrimary {
        server: Identity,
        /// The primary has none of its commits from this time on.
        since: Instant,
    },
    OnPrimary,
}

/// The latest reading of the server that lag is measured against.
struct PrimarySeen {
    server: Identity,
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
    pub fn new(max_lag: Option<Duration>, falls_back: bool, primary: Choice) -> Self {
        let (servers, writers, primary_seen, history, last_round) = Default::default();
        Self { max_lag, falls_back, servers, primary, writers, primary_seen, history, last_round }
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
        self.primary.catch_up().inspect(|newer| self.adopt(newer));
        sightings.iter().filter(|it| it.is_standby).for_each(|it| self.primary.note_standby(&it.identity));
        let primary = self.choose_primary(&sightings, *began);
        primary.inspect(|primary| self.find_writers(primary, &sightings));
        let with_commits = match self.former_primary_in_use() {
            Some((former, _)) => sightings.iter().copied().find(|it| it.identity.is_same_server(former)),
            None => primary,
        };
        match with_commits.and_then(|it| Some((&it.identity, it.position.as_ref()?))) {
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
    fn choose_primary<'a>(&mut self, sightings: &[&'a Sighting], now: Instant) -> Option<&'a Sighting> {
        let writable: Vec<_> = sightings.iter().copied().filter(|it| !it.is_standby).collect();
        let primary = match self.primary.best(writable.iter().map(|it| &it.identity)) {
            Some(best) => *writable.get(best)?,
            None => {
                let index = self.primary.expected()?.index;
                let older = writable.iter().copied().find(|it| it.identity.index == index)?;
                self.primary.is_restored(Some(&older.identity), now).then_some(older)?
            }
        };
        self.adopt(&primary.identity);
        Some(primary)
    }

    fn adopt(&mut self, primary: &Identity) {
        if let Change::Moved { .. } = self.primary.adopt(primary) {
            self.writers = Writers::Unknown;
        }
    }

    fn find_writers(&mut self, primary: &Sighting, sightings: &[&Sighting]) {
        let Some(position) = &primary.position else { return };
        // A primary that riprap has not seen promoted may have had commits before, which leaves it with more WAL.
        let was_standby = self.find(&primary.identity).is_some_and(Server::was_standby);
        let is_ahead = |it: &Position| it.snapshot != position.snapshot && (was_standby || it.lsn > position.lsn);
        let is_former = |it: &&&Sighting| {
            !it.is_standby && self.primary.is_replaced(&it.identity) && it.position.as_ref().is_some_and(is_ahead)
        };
        let on_former = sightings.iter().filter(is_former).find_map(|it| {
            Some(Writers::OnFormerPrimary { server: it.identity.clone(), since: self.has_committed_since(it)? })
        });
        if self.has_committed_since(primary).is_some() {
            self.writers = Writers::OnPrimary;
        } else if !matches!(self.writers, Writers::OnPrimary) && self.former_primary_in_use().is_none() {
            self.writers = on_former.unwrap_or_default();
        }
    }

    /// When a writable server was last seen, if it has committed since.
    fn has_committed_since(&self, sighting: &Sighting) -> Option<Instant> {
        let before = self.find(&sighting.identity).filter(|it| !it.is_standby())?;
        (before.position()?.snapshot != sighting.position.as_ref()?.snapshot).then(|| before.seen_at())
    }

    /// The former primary that still runs and has all the commits, and since when the primary has lacked some.
    fn former_primary_in_use(&self) -> Option<(&Identity, Instant)> {
        let Writers::OnFormerPrimary { server, since } = &self.writers else { return None };
        self.is_present(server).then_some((server, *since))
    }

    /// Why readers may not fall back to the primary.
    fn primary_objection(&self, now: Instant) -> Option<String> {
        let ((former, since), max_lag) = (self.former_primary_in_use()?, self.max_lag?);
        (since + max_lag < now).then(|| {
            let (max_lag, former) = (Timeout::from(max_lag), former.address);
            format!("it was promoted, but lags by more than max_lag ({max_lag}), as commits still go to {former}")
        })
    }

    /// WAL without a commit changes nothing that a reader could see, so no standby is late for lacking it.
    fn read_primary(&mut self, primary: &Identity, position: &Position, at: Instant) {
        let before = self.primary_seen.as_ref().filter(|seen| !seen.server.is_same_server(primary));
        if let Some(before) = before {
            self.servers.iter_mut().for_each(Server::forget_divergence);
            self.history.rewind(if position.is_of_system(&before.system) { position.lsn } else { 0 });
        }
        let is_idle = before.is_none()
            && self.find(primary).and_then(Server::position).is_some_and(|it| it.snapshot == position.snapshot);
        // An asynchronous commit is flushed a moment after it shows.
        let was_idle = self.primary_seen.as_ref().is_none_or(|seen| seen.was_idle);
        let unchanged = self.history.end().filter(|_| is_idle && was_idle && self.history.is_exact());
        self.history.add(unchanged.unwrap_or(position.lsn), at);
        if unchanged.is_none() {
            self.servers.iter_mut().for_each(|server| server.compare_with_primary(position.lsn, at));
        }
        let (server, system) = (primary.clone(), position.system.clone());
        self.primary_seen = Some(PrimarySeen { server, at, system, was_idle: is_idle });
    }

    /// If the primary has not answered, the WAL ends where the standbys have it: if one still streams, or if the primary has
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
        self.servers.iter_mut().for_each(|server| server.note_answer_of(&sighting.identity));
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
        if !standbys.is_empty() || !self.falls_back || self.primary_objection(now).is_some() {
            return standbys;
        }
        present.filter(|it| !it.is_standby() && self.is_primary(it.identity())).map(Server::identity).collect()
    }

    /// Whether readers may use a connection to `identity`, which was a standby or was not when the connection opened.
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
            _ if self.falls_back && self.is_primary(identity) => self.primary_objection(now).unwrap_or_default(),
            _ if self.falls_back => "it is writable, but another server was promoted in its place".into(),
            _ => "it is not a standby".into(),
        }
    }

    /// As of each standby's latest round.
    pub fn standbys(&self) -> Vec<StandbyStatus> {
        self.servers.iter().filter_map(|server| server.status(self.max_lag)).collect()
    }
}
