//! Finds the right server for each new connection, and moves to another when a dial or a check shows a promotion.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::{BoxStream, select_all};
use parking_lot::Mutex;
use tokio::time::sleep;

use super::checks::{CheckEnd, Checks};
use super::choice::{Change, Choice, Identity};
use super::connection::{Connection, DialError};
use super::dial::{Dialler, step_timeout};
use super::handshake::{Login, Needs};
use super::logins::Logins;
use super::monitor::Monitor;
use super::search::{Failure, Outcome, ServerDial, Verdict, gather};
use super::sockets::Sockets;
use crate::config::{Address, Route, Target};
use crate::health::EventKind;
use crate::net::ServerAddress;

/// Once a usable server has answered, how long a client waits for a better one.
const WAIT_FOR_BETTER: Duration = Duration::from_secs(1);
pub(super) const CHECK_TIMEOUT: Duration = Duration::from_secs(5);
/// How often a dial that takes long looks whether riprap has moved on.
const POLL: Duration = Duration::from_millis(250);

pub(super) struct Finder {
    servers: Vec<Address>,
    target: Target,
    monitor: Arc<Monitor>,
    dialler: Mutex<Arc<Dialler>>,
    logins: Logins,
    state: Arc<Mutex<State>>,
}

struct State {
    choice: Choice,
    sockets: Sockets,
    checks: Checks,
    /// Other addresses at which the server in use has answered, such as the second of `localhost`.
    aliases: Vec<ServerAddress>,
    /// There has been more than one address to try.
    has_alternatives: bool,
}

impl Finder {
    pub(super) fn new(route: &Route, choice: Choice, dialler: Arc<Dialler>, monitor: Arc<Monitor>) -> Self {
        let (servers, target, dialler) = (route.servers.clone(), route.target, Mutex::new(dialler));
        let (sockets, aliases) = Default::default();
        let (checks, has_alternatives) = (Checks::new(servers.len()), servers.len() > 1);
        let state = State { choice, sockets, checks, aliases, has_alternatives };
        Self { servers, target, monitor, dialler, logins: Logins::default(), state: Arc::new(Mutex::new(state)) }
    }

    pub(super) fn dialler(&self) -> Arc<Dialler> {
        self.dialler.lock().clone()
    }

    pub(super) fn set_dialler(&self, dialler: Arc<Dialler>) {
        *self.dialler.lock() = dialler;
    }

    /// The address of the server in use.
    pub(super) fn address(&self) -> Option<ServerAddress> {
        self.state.lock().choice.place().map(|(_, address)| address)
    }

    pub(super) fn server_start(&self) -> Option<Box<[u8]>> {
        self.state.lock().choice.identity()?.started.clone()
    }

    /// Whether this is the server in use, with no restart since.
    pub fn is_in_use(&self, server: &Identity) -> bool {
        self.state.lock().choice.is_current(server)
    }

    /// The logins that hang on the server in use although it answers, each with when it began.
    pub(super) fn hung_logins(&self) -> Vec<(Arc<Login>, Instant)> {
        self.logins.hung(self.address())
    }

    pub(super) async fn find(&self, login: &Arc<Login>, began: Instant) -> Result<Connection, DialError> {
        let connection = loop {
            tokio::select! {
                outcome = self.choose(login, began) => break outcome?,
                () = self.until_moved(login) => {}
            }
        };
        let State { choice, sockets, .. } = &mut *self.state.lock();
        sockets.add(&connection.handle);
        // Another dial may have found a new primary meanwhile.
        choice.identity().filter(|_| self.target == Target::Primary).inspect(|primary| sockets.end_all_but(primary));
        Ok(connection)
    }

    /// Ends once a dial has taken long and riprap uses another server, since the dial may hang on the old one.
    async fn until_moved(&self, login: &Login) {
        let before = self.state.lock().choice.identity().cloned();
        sleep(step_timeout(login) / 2).await;
        while before.as_ref().is_none_or(|before| self.is_in_use(before)) {
            sleep(POLL).await;
        }
    }

    async fn choose(&self, login: &Arc<Login>, began: Instant) -> Result<Connection, DialError> {
        self.catch_up();
        if let Some((index, address)) = self.place_to_stay(began) {
            match self.dial(index, login).run(move |all| all.retain(|other| *other == address)).next().await {
                Some(Ok(it)) if self.is_in_use(&it.identity) => return Ok(it),
                Some(Ok(it)) => it.close().await,
                Some(Err(failure)) if !failure.is_unreachable() => return Err(failure.error),
                Some(Err(_)) | None => {}
            }
        }
        let dials = (0..self.servers.len()).map(|index| self.dial_every_address(index, login));
        let (mut found, failures) = self.gather_until_promoted(select_all(dials).boxed(), WAIT_FOR_BETTER).await;
        let outcome = match self.take_best(&mut found, began).or_else(|| self.take_restored(&mut found, &failures)) {
            Some(connection) => {
                self.state.lock().checks.compared_all(Instant::now());
                self.monitor.succeeded();
                Ok(connection)
            }
            None => Err(self.failed(failures, &found, began)),
        };
        found.into_iter().for_each(Connection::spawn_close);
        outcome
    }

    /// Moves to a primary that another cluster has found.
    fn catch_up(&self) {
        let mut state = self.state.lock();
        if let Some(newer) = state.choice.catch_up() {
            self.adopt(&mut state, &newer, Instant::now());
        }
    }

    /// Where to dial without a search: at the server in use, while checks watch the others.
    fn place_to_stay(&self, now: Instant) -> Option<(usize, ServerAddress)> {
        let is_down = self.monitor.is_down();
        let state = self.state.lock();
        let stays = match self.target {
            Target::Any | Target::Standby | Target::PreferStandby => self.servers.len() > 1,
            Target::Primary => state.has_alternatives && state.checks.are_current(now),
        };
        state.choice.place().filter(|_| stays && !is_down)
    }

    pub(super) fn dial(&self, index: usize, login: &Arc<Login>) -> ServerDial {
        let (server, needs) = (self.servers[index].clone(), Needs { index, target: self.target });
        ServerDial { dialler: self.dialler(), logins: self.logins.clone(), server, login: login.clone(), needs }
    }

    /// Leaves out aliases, so that the server in use gets one login.
    fn dial_every_address(&self, index: usize, login: &Arc<Login>) -> BoxStream<'static, Outcome> {
        let (state, is_down) = (self.state.clone(), self.monitor.is_down());
        self.dial(index, login).run(move |addresses| {
            let mut state = state.lock();
            state.choice.resolved(index, addresses);
            if !is_down && state.choice.place().is_some_and(|(_, current)| addresses.contains(&current)) {
                addresses.retain(|address| !state.aliases.contains(address));
            }
            state.has_alternatives |= addresses.len() > 1;
        })
    }

    /// Waits for all `dials`, but no longer than `patience` after one has succeeded, and not at all after one has found
    /// a promotion.
    async fn gather_until_promoted(
        &self,
        dials: BoxStream<'_, Outcome>,
        patience: Duration,
    ) -> (Vec<Connection>, Vec<Failure>) {
        let is_promoted = |it: &Connection| self.state.lock().choice.is_promoted(&it.identity);
        let (found, failures) = gather(dials, |it| Some(if is_promoted(it) { Duration::ZERO } else { patience })).await;
        let State { choice, .. } = &mut *self.state.lock();
        failures.iter().filter_map(Failure::standby).for_each(|standby| choice.note_standby(standby));
        (found, failures)
    }

    fn take_best(&self, found: &mut Vec<Connection>, began: Instant) -> Option<Connection> {
        let mut state = self.state.lock();
        let best = found.swap_remove(state.choice.best(found.iter().map(|connection| &connection.identity))?);
        self.adopt(&mut state, &best.identity, began);
        let aliases = found.iter().map(|other| &other.identity).filter(|other| other.is_same_server(&best.identity));
        state.aliases.extend(aliases.map(|alias| alias.address));
        state.aliases.retain(|alias| *alias != best.identity.address);
        state.aliases.sort_unstable();
        state.aliases.dedup();
        Some(best)
    }

    /// Takes a server with an older timeline, if it is a restored backup. The server in use is not replaced while it is
    /// merely down, or while connections to it are open.
    fn take_restored(&self, older: &mut Vec<Connection>, failures: &[Failure]) -> Option<Connection> {
        let (mut state, now) = (self.state.lock(), Instant::now());
        let expected = state.choice.expected()?;
        let is_gone =
            !failures.iter().any(|it| it.is_at(Some(expected.place()))) && !state.sockets.has_any_to(expected);
        let position = older.iter().position(|it| is_gone && it.identity.index == expected.index);
        // A client's wrong password says nothing about the server.
        if older.is_empty() && failures.iter().any(|failure| !failure.is_unreachable()) {
            return None;
        }
        state.choice.is_restored(position.map(|position| &older[position].identity), now).then_some(())?;
        let restored = older.swap_remove(position?);
        let address = restored.peer.address;
        let message = format!("{address} has gone back to an older timeline, as if restored from a backup");
        self.monitor.raise(EventKind::Error, message);
        self.adopt(&mut state, &restored.identity, restored.opened);
        Some(restored)
    }

    fn adopt(&self, state: &mut State, server: &Identity, began: Instant) {
        let change = state.choice.adopt(server);
        if change != Change::None {
            state.aliases.clear();
            self.logins.outdate(began);
        }
        if self.target == Target::Primary && change != Change::None {
            self.monitor.primary_changed(began);
            state.sockets.end_all_but(server);
        }
        if let Change::Moved { from } = change
            && (self.target == Target::Primary || self.monitor.is_down() || self.servers.len() > 1)
        {
            let message = match server.address {
                address if address == from => format!("{address} now leads to another primary"),
                address => format!("now using {address} in place of {from}"),
            };
            self.monitor.raise(EventKind::Failover, message);
        }
    }

    /// Decides whether finding no usable server is an outage, or a refusal of this login.
    fn failed(&self, failures: Vec<Failure>, deposed: &[Connection], began: Instant) -> DialError {
        let reason = |it: &Connection| {
            format!("{}: it is writable, but another server was promoted in its place", it.peer.address)
        };
        let current = self.state.lock().choice.place();
        match Verdict::of(failures, deposed.iter().map(reason).collect(), current, &self.servers) {
            Verdict::Refused { error, have_all_answered } => {
                if have_all_answered {
                    self.monitor.succeeded();
                }
                error
            }
            Verdict::Outage { reasons, is_shutting_down } => {
                let why = reasons.join("; ");
                self.monitor.failed(&why, is_shutting_down, began);
                DialError::unreachable(why)
            }
        }
    }

    /// See [`Cluster::begin_checks`](super::Cluster::begin_checks). The indexes are those of the servers.
    pub fn begin_checks(&self, last_use: Option<Instant>, now: Instant) -> Vec<(usize, bool)> {
        let State { choice, checks, .. } = &mut *self.state.lock();
        let Some((current, _)) = choice.place().filter(|_| self.target == Target::Primary) else { return Vec::new() };
        let needed_at = |index| if index == current { last_use } else { Some(now) };
        let is_due = |index: &usize| needed_at(*index).is_some_and(|at| checks.is_due(*index, at));
        let due: Vec<_> = (0..self.servers.len()).filter(is_due).map(|index| (index, index == current)).collect();
        due.iter().for_each(|(index, _)| checks.begin(*index, now));
        due
    }

    /// Whether open connections are kept from clients, because their address may have moved to another server unnoticed.
    pub fn awaits_check(&self, now: Instant) -> bool {
        let state = self.state.lock();
        self.target == Target::Primary && state.choice.place().is_some_and(|(index, _)| state.checks.holds(index, now))
    }

    /// Runs a check that has begun. It moves to a server that has been promoted, or that has taken over the name or
    /// address in use, although the server in use may still answer.
    pub async fn check(&self, index: usize, login: Option<&Arc<Login>>) -> CheckEnd {
        let Some(login) = login else {
            self.state.lock().checks.end(index, CheckEnd::Refused, Instant::now());
            return CheckEnd::Refused;
        };
        self.catch_up();
        let began = Instant::now();
        let dials = self.dial_every_address(index, login).take_until(sleep(CHECK_TIMEOUT)).boxed();
        let (found, failures) = self.gather_until_promoted(dials, CHECK_TIMEOUT).await;
        let end = Failure::end_of_check(&found, &failures);
        let (mut eligible, others): (Vec<_>, Vec<_>) = {
            let State { choice, .. } = &*self.state.lock();
            let is_own = choice.place().is_some_and(|(current, _)| current == index);
            let has_missed_current = failures.iter().any(|failure| failure.is_at(choice.place()));
            found.into_iter().partition(|it| choice.is_promoted(&it.identity) || (is_own && !has_missed_current))
        };
        let best = self.take_best(&mut eligible, began);
        self.state.lock().checks.end(index, end, Instant::now());
        join_all(best.into_iter().chain(eligible).chain(others).map(Connection::close)).await;
        end
    }
}
