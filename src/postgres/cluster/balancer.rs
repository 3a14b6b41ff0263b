//! Connects to the standbys of a `standby` or `prefer-standby` route, and retires the connections to those that may no
//! longer serve it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::select_all;
use parking_lot::Mutex;
use tokio::time::sleep;

use super::checks::CheckEnd;
use super::choice::{Choice, Identity};
use super::connection::{Condition, Connection, DialError};
use super::finder::{CHECK_TIMEOUT, Finder};
use super::handshake::Login;
use super::monitor::Monitor;
use super::search::{Failure, Outcome, Verdict, gather};
use super::spread::Spread;
use super::topology::{Cause, Miss, PATIENCE, Round, Sighting, StandbyStatus, Topology};
use crate::config::{Address, Route, Target};
use crate::health::EventKind;
use crate::net::ServerAddress;

/// How often the connections are compared with what the rounds have found, besides after each round.
const REVIEW_INTERVAL: Duration = Duration::from_millis(500);
/// After a server has ended a backend, dials go to that server for this long. That shows whether the server is shutting
/// down. If it is not, an administrator ended the read, which must then not run again elsewhere.
const REVISIT_FOR: Duration = Duration::from_millis(250);

pub(super) struct Balancer {
    servers: Vec<Address>,
    monitor: Arc<Monitor>,
    state: Mutex<State>,
}

struct State {
    topology: Topology,
    spread: Spread,
    /// `None` while a check runs.
    next_check: Option<Instant>,
    next_review: Instant,
    revisit: Option<(Identity, Instant)>,
    /// What the events have said so far.
    left_out: Vec<ServerAddress>,
    has_fallen_back: bool,
}

/// Which server a dial is for.
#[derive(Clone, Copy)]
pub enum Wanted<'a> {
    /// Any that serves the route.
    Any,
    /// The one at which the pool with this id has fewest connections.
    ForPool(u64),
    /// The primary, whatever the route's target.
    Primary,
    Server(&'a Identity),
}

impl Balancer {
    /// `None` for a route that uses one server at a time.
    pub fn new(route: &Route, primary: Choice, monitor: Arc<Monitor>, now: Instant) -> Option<Self> {
        let state = State {
            topology: Topology::new(route.lag_limit(), route.target == Target::PreferStandby, primary),
            spread: Spread::default(),
            next_check: Some(now),
            next_review: now,
            revisit: None,
            left_out: Vec::new(),
            has_fallen_back: false,
        };
        route.target.uses_standbys().then(|| Self { servers: route.servers.clone(), monitor, state: Mutex::new(state) })
    }

    pub async fn find(&self, finder: &Finder, login: &Arc<Login>, wanted: Wanted<'_>) -> Result<Connection, DialError> {
        let pool = if let Wanted::ForPool(pool) = wanted { Some(pool) } else { None };
        let connection = match wanted {
            Wanted::Server(server) => return self.dial(finder, login, server).await.map_err(|it| it.error),
            Wanted::Primary => self.search_for_primary(finder, login).await?,
            Wanted::Any | Wanted::ForPool(_) => match self.dial_a_target(finder, login, pool).await {
                Some(outcome) => outcome?,
                None => self.search(finder, login, pool).await?,
            },
        };
        self.state.lock().spread.add(pool, &connection.handle, connection.is_standby);
        Ok(connection)
    }

    /// Goes by the last round. `None` if that is too old, or has proved wrong.
    async fn dial_a_target(
        &self,
        finder: &Finder,
        login: &Arc<Login>,
        pool: Option<u64>,
    ) -> Option<Result<Connection, DialError>> {
        let target = (!self.monitor.is_down()).then(|| self.state.lock().next_target(pool, Instant::now()))??;
        match self.dial(finder, login, &target).await {
            Ok(it) if self.state.lock().topology.allows(&it.identity, it.is_standby, Instant::now()) => Some(Ok(it)),
            Ok(it) => {
                it.close().await;
                None
            }
            // The others have the same passwords.
            Err(failure) if failure.is_wrong_password() || matches!(failure.error, DialError::NeedsPassword) => {
                Some(Err(failure.error))
            }
            Err(_) => None,
        }
    }

    async fn dial(&self, finder: &Finder, login: &Arc<Login>, server: &Identity) -> Outcome {
        let (index, address, began) = (server.index, server.address, Instant::now());
        let mut outcomes = finder.dial(index, login).run(move |all| all.retain(|other| *other == address));
        let outcome = match outcomes.next().await {
            Some(outcome) => outcome,
            None => {
                let error = DialError::unreachable(format!("its name no longer has the address {address}"));
                Err(Failure { index, address: Some(address), error })
            }
        };
        if let Some(miss) = outcome.as_ref().err().and_then(miss) {
            self.change(|topology| topology.missed(&miss, began));
        }
        outcome
    }

    async fn search(&self, finder: &Finder, login: &Arc<Login>, pool: Option<u64>) -> Result<Connection, DialError> {
        let began = Instant::now();
        let (mut found, failures) = self.round(finder, login, None).await;
        let chosen = self.state.lock().choose(&found, pool, login, Instant::now());
        let outcome = match chosen {
            Some(index) => {
                self.monitor.succeeded();
                Ok(found.swap_remove(index))
            }
            None => Err(self.failed(&found, failures, began)),
        };
        found.into_iter().for_each(Connection::spawn_close);
        outcome
    }

    async fn search_for_primary(&self, finder: &Finder, login: &Arc<Login>) -> Result<Connection, DialError> {
        let (mut found, _) = self.round(finder, login, None).await;
        let is_primary = |it: &Connection| !it.is_standby && self.state.lock().topology.is_primary(&it.identity);
        let primary = found.iter().position(is_primary).map(|index| found.swap_remove(index));
        join_all(found.into_iter().map(Connection::close)).await;
        primary.ok_or_else(|| DialError::unreachable("the primary did not let riprap in"))
    }

    fn failed(&self, unfit: &[Connection], failures: Vec<Failure>, began: Instant) -> DialError {
        let reason = |it: &Connection| {
            format!("{}: {}", it.peer.address, self.state.lock().topology.objection(&it.identity, began))
        };
        match Verdict::of(failures, unfit.iter().map(reason).collect(), None, &self.servers) {
            Verdict::Refused { error, .. } => error,
            Verdict::Outage { reasons, is_shutting_down } => {
                let why = reasons.join("; ");
                self.monitor.failed(&why, is_shutting_down, began);
                DialError::unreachable(why)
            }
        }
    }

    /// Logs in at every address of every server, for at most `limit`, and takes in what they show.
    async fn round(
        &self,
        finder: &Finder,
        login: &Arc<Login>,
        limit: Option<Duration>,
    ) -> (Vec<Connection>, Vec<Failure>) {
        let began = Instant::now();
        let dials = select_all((0..self.servers.len()).map(|index| finder.dial(index, login).run(|_| {})));
        let dials = match limit {
            Some(limit) => dials.take_until(sleep(limit)).boxed(),
            None => dials.boxed(),
        };
        // A server that is of no use must not cut short the wait for one that is.
        let is_awaited = |it: &Connection| limit.is_some() || it.is_standby || login.route.target != Target::Standby;
        let (found, failures) = gather(dials, |it| is_awaited(it).then_some(PATIENCE)).await;
        let sighting = |it: &Connection| {
            let (identity, position) = (it.identity.clone(), it.profile.position.clone());
            Sighting { identity, is_standby: it.is_standby, position }
        };
        if login.startup.replication.is_none() {
            let (sightings, misses) =
                (found.iter().map(sighting).collect(), failures.iter().filter_map(miss).collect());
            self.change(|topology| topology.update(&Round { began, ended: Instant::now(), sightings, misses }));
        }
        (found, failures)
    }

    fn change(&self, change: impl FnOnce(&mut Topology)) {
        let events = {
            let mut state = self.state.lock();
            change(&mut state.topology);
            state.retire_unfit(Instant::now());
            state.take_events(Instant::now())
        };
        for (kind, message) in events {
            match kind {
                EventKind::Error => self.monitor.advise(message),
                _ => self.monitor.raise(kind, message),
            }
        }
    }

    /// Says whether a check is due. If so, [`Self::check`] must follow.
    pub fn begin_check(&self, now: Instant) -> bool {
        self.state.lock().next_check.take_if(|due| *due <= now).is_some()
    }

    pub async fn check(&self, finder: &Finder, login: Option<&Arc<Login>>) -> CheckEnd {
        let began = Instant::now();
        let (found, failures) = match login {
            Some(login) => self.round(finder, login, Some(CHECK_TIMEOUT)).await,
            None => Default::default(),
        };
        let end = Failure::end_of_check(&found, &failures);
        {
            let mut state = self.state.lock();
            state.next_check = Some(began + end.pause(state.topology.interval()));
        }
        found.into_iter().for_each(Connection::spawn_close);
        end
    }

    /// Retires the connections that have become unfit or uneven. Gives the number of servers to spread over.
    pub fn review(&self, now: Instant) -> usize {
        let state = &mut *self.state.lock();
        if state.next_review <= now {
            state.next_review = now + REVIEW_INTERVAL;
            state.retire_unfit(now);
            state.spread.even_out(&state.topology.targets(now));
        }
        state.topology.targets(now).len()
    }

    pub fn note_termination(&self, server: &Identity, now: Instant) {
        self.state.lock().revisit = Some((server.clone(), now + REVISIT_FOR));
    }

    pub fn is_present(&self, server: &Identity) -> bool {
        self.state.lock().topology.is_present(server)
    }

    /// The first of the servers in use, and every standby.
    pub fn status(&self, now: Instant) -> (Option<ServerAddress>, Vec<StandbyStatus>) {
        let topology = &self.state.lock().topology;
        (topology.targets(topology.last_round().unwrap_or(now)).first().map(|it| it.address), topology.standbys())
    }
}

impl State {
    fn next_target(&mut self, pool: Option<u64>, now: Instant) -> Option<Identity> {
        let targets = if self.topology.is_current(now) { self.topology.targets(now) } else { Vec::new() };
        let revisit = self.revisit.as_ref().filter(|(_, until)| now < *until);
        let revisit = revisit.and_then(|(server, _)| targets.iter().copied().find(|it| it.is_same_server(server)));
        revisit.or_else(|| self.spread.pick(pool, &targets, now)).cloned()
    }

    /// A replication connection cannot be asked for its position, so any standby will do for it.
    fn choose(&mut self, found: &[Connection], pool: Option<u64>, login: &Login, now: Instant) -> Option<usize> {
        if login.startup.replication.is_some() {
            let is_fit = |it: &Connection| it.is_standby || login.route.target == Target::PreferStandby;
            let fit = found.iter().enumerate().filter(|(_, it)| is_fit(it));
            let timeline = |it: &Connection| it.identity.timeline.as_ref().map(|timeline| timeline.id);
            return fit.max_by_key(|(_, it)| (it.is_standby, timeline(it))).map(|(index, _)| index);
        }
        let position = |target: &Identity| found.iter().position(|it| it.identity.is_same_server(target));
        let mut targets = self.topology.targets(now);
        targets.retain(|target| position(target).is_some());
        position(self.spread.pick(pool, &targets, now)?)
    }

    /// A connection to a former primary is ended at once, since what it writes would be lost.
    fn retire_unfit(&self, now: Instant) {
        for (handle, is_standby) in self.spread.open() {
            if !is_standby && self.topology.is_deposed(handle.server()) {
                handle.end();
            }
            if !handle.is_retired() && !self.topology.allows(handle.server(), is_standby, now) {
                handle.retire();
            }
        }
    }

    fn take_events(&mut self, now: Instant) -> Vec<(EventKind, String)> {
        let (mut events, standbys) = (Vec::new(), self.topology.standbys());
        for StandbyStatus { address, left_out, .. } in &standbys {
            match (left_out, self.left_out.contains(address)) {
                (Some(why), false) => events.push((EventKind::Error, format!("standby {address} is left out: {why}"))),
                (None, true) => events.push((EventKind::ConnectionRestored, format!("standby {address} is back"))),
                _ => {}
            }
        }
        self.left_out = standbys.iter().filter(|it| it.left_out.is_some()).map(|it| it.address).collect();
        if let Some(first) = self.topology.targets(now).first() {
            let has_fallen_back = self.topology.allows(first, false, now);
            let message = match has_fallen_back {
                true => format!("no standby is fit, so reads go to the primary {}", first.address),
                false => "reads have returned to the standbys".into(),
            };
            let has_changed = std::mem::replace(&mut self.has_fallen_back, has_fallen_back) != has_fallen_back;
            events.extend(has_changed.then_some((EventKind::Failover, message)));
        }
        events
    }
}

/// A failed name look-up says nothing of a server.
fn miss(failure: &Failure) -> Option<Miss> {
    let cause = match failure.error {
        DialError::Unreachable { condition: Condition::Stopped | Condition::ShuttingDown, .. } => Cause::Stopped,
        DialError::Unreachable { .. } => Cause::Unreachable,
        DialError::Refused(_) | DialError::NeedsPassword => Cause::Refused,
    };
    Some(Miss { place: (failure.index, failure.address?), cause })
}
