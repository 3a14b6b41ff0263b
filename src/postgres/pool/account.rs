//! What riprap knows about the logins of one user to one database. It outlasts reloads.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use super::login_cache::LoginCache;
use super::revocation::{Revocations, next_client_id};
use crate::config::Route;
use crate::postgres::auth::hba::Roles;
use crate::postgres::auth::{Credential, PasswordHash, ServerCheck};
use crate::postgres::cluster::{Connection, Fingerprint, Profile};
use crate::postgres::defaults::Defaults;
use crate::postgres::session::{Reported, Settings};

/// Larger settings are not kept beyond their client, since no budget counts them then.
const MAX_SHARED: usize = 2048;

#[derive(Default)]
pub struct Account {
    /// Under one lock, so that a client's id tells which credential and which role it was admitted for.
    state: Mutex<State>,
    checking: tokio::sync::Mutex<()>,
    guessing: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct State {
    logins: LoginCache,
    /// The latest client's startup settings.
    startup_settings: Settings,
    revocations: Revocations,
    /// Of the last login check that the server accepted.
    check: ServerCheck,
    defaults: Arc<Defaults>,
    /// Of the login that read `defaults`.
    fingerprint: Option<Fingerprint>,
    /// The system on which the ids in `fingerprint` have their meaning.
    system: Option<Box<[u8]>>,
    /// The latest result of `auth_query` for this user.
    hash: Option<PasswordHash>,
    /// The latest question about the user's roles, and its answer.
    roles: Option<(String, Roles)>,
}

/// Lets the next login go on when it is dropped.
type Turn<'a> = tokio::sync::MutexGuard<'a, ()>;

pub struct Admitted {
    /// Greater than that of every earlier client.
    pub id: u64,
    pub reported: Reported,
    pub defaults: Arc<Defaults>,
    pub check: ServerCheck,
    /// A replication client's own connection.
    pub connection: Option<Box<Connection>>,
}

/// A login check that the server has accepted.
pub(super) struct Accepted {
    pub credential: Credential,
    pub check: ServerCheck,
    pub reported: Reported,
    pub began: Instant,
    /// The fingerprint was the same before and after it, so `reported` belongs to the known defaults.
    pub is_settled: bool,
}

impl Account {
    /// `settings`, in the same memory as the latest client's if they are equal. A pool's clients mostly start alike.
    pub fn share(&self, settings: Settings) -> Settings {
        let latest = &mut self.state.lock().startup_settings;
        if *latest != settings && settings.size() <= MAX_SHARED {
            *latest = settings.clone();
        }
        if *latest == settings { latest.clone() } else { settings }
    }

    /// The hash of the user's password that was last seen, for use during an outage.
    pub fn last_hash(&self) -> Option<PasswordHash> {
        self.state.lock().hash.clone()
    }

    pub fn set_last_hash(&self, hash: Option<PasswordHash>) {
        self.state.lock().hash = hash;
    }

    /// The last answer to this `question` about the user's roles, for use during an outage.
    pub fn last_roles(&self, question: &str) -> Option<Roles> {
        self.state.lock().roles.as_ref().filter(|(asked, _)| asked == question).map(|(_, roles)| roles.clone())
    }

    pub fn set_last_roles(&self, question: String, roles: Roles) {
        self.state.lock().roles = Some((question, roles));
    }

    /// Login checks take turns, so that they exceed the pool's cap by one connection at most.
    pub(super) async fn turn_to_check(&self) -> Turn<'_> {
        self.checking.lock().await
    }

    pub(super) fn is_checking(&self) -> bool {
        self.checking.try_lock().is_err()
    }

    /// A login with an unknown password takes this turn first, so other logins wait behind one wrong password at most.
    pub(super) async fn turn_to_guess(&self) -> Turn<'_> {
        self.guessing.lock().await
    }

    pub(super) fn logins(&self) -> MappedMutexGuard<'_, LoginCache> {
        MutexGuard::map(self.state.lock(), |state| &mut state.logins)
    }

    pub(super) fn revocations(&self) -> MappedMutexGuard<'_, Revocations> {
        MutexGuard::map(self.state.lock(), |state| &mut state.revocations)
    }

    pub(super) fn fingerprint(&self) -> Option<Fingerprint> {
        self.state.lock().fingerprint.clone()
    }

    /// The defaults under `route`, and the fingerprint that a connection must have to get them.
    pub(super) fn defaults(&self, route: &Route) -> (Arc<Defaults>, Option<Fingerprint>) {
        let mut state = self.state.lock();
        (state.defaults(route), state.fingerprint.clone())
    }

    /// Admits a client from the cache. See [`LoginCache::look_up`].
    pub(super) fn admit_cached(
        &self,
        offered: &Credential,
        settings: &Settings,
        route: &Route,
        max_age: Option<Duration>,
        arrived: Instant,
    ) -> Option<Admitted> {
        let mut state = self.state.lock();
        let reported = state.logins.look_up(offered, settings, max_age, arrived)?;
        if max_age.is_none() {
            state.revocations.admitted_unchecked();
        }
        Some(state.admit(reported, route))
    }

    /// Caches a login that the server has accepted, and admits its client.
    pub(super) fn admit_checked(&self, login: Accepted, settings: &Settings, route: &Route) -> Admitted {
        let mut state = self.state.lock();
        // A server that asks for no password would let every earlier client in again.
        if login.credential == Credential::None || login.credential == state.logins.credential() {
            state.revocations.credential_confirmed(login.began);
        } else {
            state.revocations.credential_replaced(next_client_id(), login.began);
        }
        state.check = login.check;
        state.logins.accept(login.credential, login.began);
        state.logins.store_reported(settings, login.reported.clone(), login.began, login.is_settled);
        state.admit(login.reported, route)
    }

    /// Takes in which backends a new `connection` found running.
    pub(super) fn note_backends(&self, connection: &Connection) {
        let server = connection.identity.started.as_deref().unwrap_or_default();
        self.revocations().found_running(server, &connection.profile.backends, connection.opened);
    }

    /// Notes that the server accepted `credential` for a connection of riprap's own.
    pub(super) fn note_dial(&self, credential: &Credential, connection: &Connection) {
        self.note_backends(connection);
        let mut state = self.state.lock();
        if state.logins.credential() == *credential {
            state.revocations.credential_confirmed(connection.opened);
        }
    }

    /// Takes in the defaults that a login has read, and says whether the role or the database is another one.
    pub(super) fn adopt(&self, profile: Profile) -> bool {
        let Profile { fingerprint, reading, system, .. } = profile;
        let mut state = self.state.lock();
        let is_replaced = state.system.as_ref() == Some(&system)
            && state.fingerprint.as_ref().is_some_and(|before| fingerprint.replaces(before));
        if is_replaced {
            state.revocations.name_taken_over(next_client_id());
            state.logins.forget_reports();
        }
        let defaults = state.defaults.updated(reading);
        if defaults != *state.defaults {
            state.defaults = Arc::new(defaults);
        }
        state.logins.expire_reports();
        (state.fingerprint, state.system) = (Some(fingerprint), Some(system));
        is_replaced
    }

    /// Another server or database may have other passwords and defaults, and other ids for the same role and database.
    pub(super) fn move_to_other_servers(&self) {
        let mut state = self.state.lock();
        state.logins.expire();
        state.revocations.forget_backends();
        (state.fingerprint, state.system) = (None, None);
    }
}

impl State {
    fn defaults(&mut self, route: &Route) -> Arc<Defaults> {
        if let Some(defaults) = self.defaults.under(&route.bounds()) {
            self.defaults = Arc::new(defaults);
        }
        self.defaults.clone()
    }

    fn admit(&mut self, reported: Reported, route: &Route) -> Admitted {
        // The settings can replace the cached credential without a login.
        let check = match (self.logins.is_trusted(), self.check) {
            (false, _) => ServerCheck::Password,
            (true, ServerCheck::Password) => ServerCheck::Riprap,
            (true, check) => check,
        };
        let defaults = self.defaults(route);
        Admitted { id: next_client_id(), reported, defaults, check, connection: None }
    }
}
