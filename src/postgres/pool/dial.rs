//! How a pool logs in to the server, and what it does when the login is refused or finds other defaults.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::timeout;

use super::scheduler::Refusal;
use super::{Lease, Pool};
use crate::health::EventKind;
use crate::net::holding;
use crate::postgres::auth::Credential;
use crate::postgres::cluster::{Connection, Depth, DialError, Fingerprint, Login};
use crate::postgres::defaults::Defaults;
use crate::postgres::wire::startup::{Parameter, Startup};
use crate::postgres::wire::{Notice, SqlState};

/// How many times in a row the defaults are read, if they change meanwhile.
const MAX_READINGS: usize = 4;
/// How long a short-lived connection waits for the one before it, and makes the next one wait.
const MAX_TURN: Duration = Duration::from_secs(1);

impl Pool {
    /// The login for a connection of riprap's own, with the cached credential.
    pub(super) fn login(&self) -> Arc<Login> {
        self.login_under(&self.account.defaults(&self.route).0)
    }

    /// The login for a short-lived connection that only asks the server something.
    pub fn probe_login(&self) -> Arc<Login> {
        let mut settings = self.account.defaults(&self.route).0.startup_parameters();
        settings.push((b"application_name"[..].into(), b"riprap probe"[..].into()));
        let credential = self.account.logins().credential();
        self.login_with(credential, settings, Depth::Nothing)
    }

    /// Runs `work`, which opens a short-lived connection, in turn with login checks and others of its kind. So the pool
    /// exceeds its cap by one connection at most, unless one of them hangs.
    pub async fn beyond_cap<T>(&self, work: impl Future<Output = T>) -> T {
        holding(timeout(MAX_TURN, self.account.turn_to_check()).await, MAX_TURN, work).await
    }

    fn login_under(&self, defaults: &Defaults) -> Arc<Login> {
        // No administrator's default may replace the bounds of `auth_query`.
        let depth = if self.key.is_for_auth { Depth::Nothing } else { Depth::Fingerprint };
        let credential = self.account.logins().credential();
        self.login_with(credential, defaults.startup_parameters(), depth)
    }

    fn login_with(&self, credential: Credential, settings: Vec<Parameter>, depth: Depth) -> Arc<Login> {
        let (user, database) = (self.key.user.clone(), self.key.database.clone());
        let startup = Startup { user, database, settings, ..Startup::default() };
        Arc::new(Login { startup, credential, route: self.route.clone(), depth })
    }

    /// Makes a dial that the scheduler has asked for. If it fails without a refusal, the scheduler may dial again.
    pub(super) async fn open(&self) -> Result<Lease, Option<Refusal>> {
        if let Some(error) = self.destination.refusal(&self.key) {
            return Err(Some(Refusal::Denied(error)));
        }
        let (credential, outcome) = self.dial().await;
        // Another dial is of use only if the pool has another login by now.
        let deny = |error: Notice| {
            let denial = self.refused(&credential, error.clone()).or_else(|| (!self.has_login()).then_some(error));
            denial.map(Refusal::Denied)
        };
        match outcome {
            // The settings were reloaded while it waited to dial.
            Ok(Some((connection, _))) if self.pools.by_id(self.id).is_some_and(|latest| !latest.dials_like(self)) => {
                connection.close().await;
                Err(None)
            }
            Ok(Some((connection, defaults))) => Ok(Lease::new(connection, defaults, self)),
            Ok(None) | Err(DialError::Unreachable { .. }) => Err(None),
            Err(DialError::Refused(error)) if error.code().is_class(b"53") => {
                if self.pools.update(|scheduler, _| scheduler.pool_counts(self.id)).0.waiters > 0 {
                    self.pools.make_room(self, &error);
                }
                Err(Some(Refusal::ServerFull(error)))
            }
            Err(DialError::Refused(error)) => Err(deny(error)),
            Err(DialError::NeedsPassword) => Err(deny(Notice::wrong_password(self.destination.user()))),
        }
    }

    /// Opens a connection for the pool. `None` means that the defaults have changed, and the pool must dial again.
    ///
    /// A backend takes its defaults before riprap can read the fingerprint. So it is known to have these defaults only
    /// if the fingerprint was already the same before the dial.
    pub(super) async fn dial(&self) -> (Credential, Result<Option<(Connection, Arc<Defaults>)>, DialError>) {
        let (defaults, expected) = self.account.defaults(&self.route);
        let login = self.login_under(&defaults);
        let dial = async {
            let connection = self.pools.cluster.connect_patiently(&login, self.id).await?;
            self.account.note_dial(&login.credential, &connection);
            let found = connection.profile.fingerprint.clone();
            if self.key.is_for_auth || expected.is_some_and(|expected| found.starts_like(&expected)) {
                return Ok(Some((connection, defaults)));
            }
            connection.close().await;
            let _turn = self.account.turn_to_check().await;
            if !self.account.fingerprint().is_some_and(|known| found.starts_like(&known)) {
                self.read_defaults(&login.credential, found).await?;
            }
            Ok(None)
        };
        let outcome = dial.await;
        (login.credential.clone(), outcome)
    }

    /// Reads the defaults on a connection of their own, after a login has `found` an unknown fingerprint.
    /// The caller has the turn to check logins, so that no older reading replaces a newer one.
    pub(super) async fn read_defaults(&self, credential: &Credential, mut found: Fingerprint) -> Result<(), DialError> {
        let login = self.login_with(credential.clone(), Vec::new(), Depth::Defaults);
        let mut attempts = 0..MAX_READINGS;
        let profile = loop {
            attempts.next().ok_or_else(|| DialError::unreachable("the user's defaults keep changing"))?;
            let mut connection = self.pools.cluster.connect(&login).await?;
            let profile = std::mem::take(&mut connection.profile);
            connection.close().await;
            if profile.fingerprint.starts_like(&found) {
                break profile;
            }
            found = profile.fingerprint;
        };
        // The account has gone to a pool that leads elsewhere.
        if self.pools.successor(self).is_none() {
            return Ok(());
        }
        // This comes first, so that no client that is told of the new defaults finds an old connection.
        if self.account.fingerprint().is_some_and(|before| !profile.fingerprint.starts_like(&before)) {
            self.pools.update(|scheduler, commands| scheduler.invalidate(self.id, Instant::now(), commands));
        }
        if self.account.adopt(*profile) {
            let message =
                format!("another role or database has taken the name of {}; its earlier clients are closed", self.key);
            self.pools.cluster.monitor.raise(EventKind::Error, message);
        }
        self.pools.enforce_revocation(self.id, &self.account);
        Ok(())
    }

    /// Updates the cache after the server refused a login check or a probe.
    pub(super) fn note_refusal(&self, credential: &Credential, refusal: &DialError) {
        let error = match refusal {
            DialError::Unreachable { .. } => return,
            DialError::NeedsPassword => {
                self.account.logins().note_asks_password();
                Notice::wrong_password(self.destination.user())
            }
            DialError::Refused(error) if refuses_every_client(error) => error.clone(),
            // The client's own startup parameters may be to blame, so other clients are only checked again.
            DialError::Refused(_) => return self.account.logins().expire_if(credential),
        };
        // The database takes no connections, which is no fault of the client's. `template0` never does.
        if error.code() == SqlState::NOT_IN_PREREQUISITE_STATE && self.destination.database() != b"template0" {
            self.pools.cluster.monitor.note_denial(&error);
        }
        if let denial @ Some(_) = self.refused(credential, error) {
            self.pools.update(|scheduler, commands| scheduler.set_denial(self.id, denial, Instant::now(), commands));
        }
    }

    /// Returns `error` if the refused credential is the cached one.
    fn refused(&self, credential: &Credential, error: Notice) -> Option<Notice> {
        let is_first = self.account.logins().refuse(credential)?;
        // Any client can name a database that does not exist, and the console's clients do.
        if is_first && !(self.key.is_for_auth && error.code() == SqlState::UNKNOWN_DATABASE) {
            let message = format!("the server now refuses the remembered login of {}: {error}", self.key);
            self.pools.cluster.monitor.raise(EventKind::Error, message);
        }
        Some(error)
    }
}

/// A missing `CONNECT` right has the SQLSTATE of a forbidden startup parameter, so only the routine tells them apart.
fn refuses_every_client(error: &Notice) -> bool {
    let code = error.code();
    code.is_class(b"28")
        || code == SqlState::UNKNOWN_DATABASE
        || (error.field(Notice::ROUTINE) == b"CheckMyDatabase" && !code.is_class(b"53"))
}
