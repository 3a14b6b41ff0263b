//! Decides whether a client may log in: from the login cache, or by logging in to the server as that client.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::OptionFuture;
use tokio::time::{sleep, timeout};

use super::account::Accepted;
use super::lease_request::LeaseRequest;
use super::revocation::next_client_id;
use super::scheduler::{FULL_SERVER_BACKOFF, Refusal};
use super::{Admitted, Lease, Pool, ServerSocket};
use crate::net::holding;
use crate::postgres::auth::{Credential, ServerCheck};
use crate::postgres::cluster::{Connection, Depth, DialError, Fingerprint, Login};
use crate::postgres::session::Settings;
use crate::postgres::signal::Fault;
use crate::postgres::wire::startup::Startup;
use crate::postgres::wire::{Notice, SqlState};

/// The part of `login_cache` after which one client renews the cached login, while the others still use it.
const RENEW_AFTER: f64 = 0.9;
/// How long a check that found the server full waits for one of the pool's connections, and then for its end.
const WAIT_FOR_ROOM: Duration = Duration::from_millis(250);
/// A check of an unknown password that takes longer, as in a locked database, lets another begin.
const MAX_GUESS: Duration = Duration::from_secs(2);
/// The server's routines that count connections after the password has been accepted.
const AFTER_PASSWORD: [&[u8]; 3] = [b"InitializeSessionUserId", b"CheckMyDatabase", b"InitPostgres"];

/// `None` if the server needs a password and none was offered.
pub type Admission = Result<Option<Admitted>, Fault>;

pub struct LoginCheck<'a> {
    pool: Arc<Pool>,
    startup: &'a Startup,
    settings: &'a Settings,
    offered: &'a Credential,
    arrived: Instant,
    max_age: Duration,
}

impl<'a> LoginCheck<'a> {
    pub fn new(pool: Arc<Pool>, startup: &'a Startup, settings: &'a Settings, offered: &'a Credential) -> Self {
        let max_age = pool.settings.auth.login_cache.get().unwrap_or_default();
        let max_age = if pool.account.is_checking() { max_age } else { max_age.mul_f64(RENEW_AFTER) };
        Self { pool, startup, settings, offered, arrived: Instant::now(), max_age }
    }

    pub async fn run(self) -> Admission {
        if let Some(error) = self.pool.destination.refusal(&self.pool.key) {
            return Err(error.into());
        }
        if let Some(known) = self.look_up(self.max_age()) {
            return known;
        }
        let (startup, credential, route) = (self.startup.clone(), self.offered.clone(), &self.pool.route);
        let login = Arc::new(Login { startup, credential, route: route.clone(), depth: Depth::Fingerprint });
        if self.pool.availability().opens_at(route.outage_timeout.get()).is_some_and(|opens| opens <= self.arrived) {
            return self.check_once(&login).await;
        }
        let mut full = None;
        let outcome = self.pool.within(self.arrived, self.check_until_answered(&login, &mut full)).await;
        let refusal = full.map_or(Refusal::Unavailable, Refusal::ServerFull);
        outcome.or_else(|| self.look_up(None)).unwrap_or_else(|| Err(self.pool.pools.fault(refusal)))
    }

    /// While the breaker is open no client waits. But this login may be the only way to probe, so it tries once.
    async fn check_once(&self, login: &Arc<Login>) -> Admission {
        let cluster = &self.pool.pools.cluster;
        let outcome = cluster.probe(login).await.ok_or_else(|| cluster.monitor.unavailable())?;
        let record = async {
            let _turn = OptionFuture::from(outcome.is_ok().then(|| self.pool.account.turn_to_check())).await;
            self.conclude(self.record(outcome, None).await)
        };
        let outcome = self.pool.within(Instant::now(), record).await;
        outcome.unwrap_or_else(|| Err(cluster.monitor.unavailable().into()))
    }

    /// Tries until the server, or another client's check, settles the login. While the server has no room for it,
    /// `full` holds the server's error.
    async fn check_until_answered(&self, login: &Arc<Login>, full: &mut Option<Notice>) -> Admission {
        let Pool { pools, account, .. } = &*self.pool;
        let is_guess = !account.logins().is_cached(self.offered);
        let _turn_to_guess = OptionFuture::from(is_guess.then(|| account.turn_to_guess())).await;
        loop {
            if let Some(known) = self.look_up(if full.is_some() { None } else { self.max_age() }) {
                return known;
            }
            if full.is_some() {
                sleep(FULL_SERVER_BACKOFF).await;
            }
            let permit = OptionFuture::from(is_guess.then(|| pools.guesses.acquire())).await;
            let _turn = account.turn_to_check().await;
            if let Some(known) = self.look_up(self.max_age()) {
                return known;
            }
            let expected = account.fingerprint();
            let (outcome, _room) = holding(permit, MAX_GUESS, self.connect(login)).await;
            match self.record(outcome, expected).await {
                Err(DialError::Unreachable { .. }) => *full = None,
                Err(DialError::Refused(error)) if error.code().is_class(b"53") => {
                    account.logins().note_full(self.offered, Instant::now());
                    pools.make_room(&self.pool, &error);
                    *full = Some(error);
                }
                outcome => return self.conclude(outcome),
            }
        }
    }

    /// Logs in to the server. If the pool's own connections may have filled it, one of them makes room. The pool
    /// does not replace that one until its socket is dropped.
    async fn connect(&self, login: &Arc<Login>) -> (Result<Connection, DialError>, Option<Box<ServerSocket>>) {
        let Pool { id, pools, account, .. } = &*self.pool;
        let outcome = pools.cluster.connect(login).await;
        let Err(DialError::Refused(error)) = &outcome else { return (outcome, None) };
        let (counts, _) = pools.update(|scheduler, _| scheduler.pool_counts(*id));
        // Only a client that knows a password may cost the pool a connection, and never its last.
        let is_known =
            AFTER_PASSWORD.contains(&error.field(Notice::ROUTINE)) || account.logins().is_cached(self.offered);
        let has_spare = counts.idle + counts.active > 1 && self.startup.replication.is_none();
        if error.code() != SqlState::TOO_MANY_CONNECTIONS || !is_known || !has_spare {
            return (outcome, None);
        }
        let mut request = LeaseRequest::new(self.pool.clone()).await;
        let Ok(Ok(Lease { mut socket, .. })) = timeout(WAIT_FOR_ROOM, request.answer()).await else {
            return (outcome, None);
        };
        let _ = timeout(WAIT_FOR_ROOM, socket.log_out()).await;
        (pools.cluster.connect(login).await, Some(socket))
    }

    /// How old a cached login may be. There is no limit while the server cannot be asked.
    fn max_age(&self) -> Option<Duration> {
        let is_available = !self.pool.availability().is_unavailable();
        is_available.then_some(self.max_age)
    }

    fn look_up(&self, max_age: Option<Duration>) -> Option<Admission> {
        let Pool { account, route, .. } = &*self.pool;
        if self.startup.replication.is_some() {
            return None;
        }
        if *self.offered == Credential::None && account.logins().asks_password() {
            return Some(Ok(None));
        }
        account.admit_cached(self.offered, self.settings, route, max_age, self.arrived).map(|it| Ok(Some(it)))
    }

    /// Caches a login that the server has accepted. The fingerprint was `expected` before the login began.
    async fn record(
        &self,
        outcome: Result<Connection, DialError>,
        expected: Option<Fingerprint>,
    ) -> Result<Admitted, DialError> {
        let Pool { id, pools, account, route, .. } = &*self.pool;
        let connection = outcome?;
        pools.sync_availability();
        let (reported, check, began) = (connection.reported.clone(), connection.check, connection.opened);
        if self.startup.replication.is_some() {
            let connection = Some(Box::new(connection));
            return Ok(Admitted { id: next_client_id(), reported, defaults: Arc::default(), check, connection });
        }
        account.note_backends(&connection);
        let found = connection.profile.fingerprint.clone();
        // Close it first, so that it is gone before the next dial.
        connection.close().await;
        let is_settled = expected.is_some_and(|expected| found.logs_in_like(&expected));
        if !is_settled {
            self.pool.read_defaults(self.offered, found).await?;
        }
        let credential = if check == ServerCheck::Password { self.offered.clone() } else { Credential::None };
        let admitted =
            account.admit_checked(Accepted { credential, check, reported, began, is_settled }, self.settings, route);
        pools.enforce_revocation(*id, account);
        pools.update(|scheduler, commands| scheduler.set_denial(*id, None, Instant::now(), commands));
        Ok(admitted)
    }

    fn conclude(&self, outcome: Result<Admitted, DialError>) -> Admission {
        let error = match outcome {
            Ok(admitted) => return Ok(Some(admitted)),
            Err(error) => error,
        };
        self.pool.pools.sync_availability();
        if self.startup.replication.is_none() {
            self.pool.note_refusal(self.offered, &error);
        }
        match error {
            DialError::NeedsPassword => Ok(None),
            DialError::Refused(error) => Err(error.into()),
            DialError::Unreachable { .. } => Err(self.pool.pools.cluster.monitor.unavailable().into()),
        }
    }
}
