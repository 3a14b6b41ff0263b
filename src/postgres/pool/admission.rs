//! Deciding whether a client may in: from memory, or by logging in to the server as it would.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::OptionFuture;

use super::Pool;
use super::ledger::Refusal;
use super::logins::Freshness;
use crate::health::EventKind;
use crate::postgres::auth::Credential;
use crate::postgres::cluster::{Connection, DialError, Login};
use crate::postgres::session::{Reported, Settings};
use crate::postgres::signal::Fault;
use crate::postgres::wire::startup::Startup;
use crate::postgres::wire::{Notice, SqlState};

/// The pause before a server that had no room is asked again.
const FULL_SERVER_PAUSE: Duration = Duration::from_millis(250);

pub struct Admitted {
    pub greeting: Reported,
    /// The server asks for no password, so nothing about the client has been checked.
    pub trusted: bool,
    /// A replication client's own connection.
    pub connection: Option<Box<Connection>>,
}

pub enum Denied {
    NeedsPassword,
    Fault(Fault),
}

impl Pool {
    pub async fn admit(
        &self,
        startup: &Startup,
        settings: &Settings,
        offered: &Credential,
    ) -> Result<Admitted, Denied> {
        let recall = |freshness| self.recall(offered, settings, freshness).filter(|_| startup.replication.is_none());
        if let Some(known) = recall(self.freshness()) {
            return known;
        }
        let (began, cluster) = (Instant::now(), &self.pools.cluster);
        let login =
            Arc::new(Login { startup: startup.clone(), credential: offered.clone(), route: self.route.clone() });
        // With the breaker open nobody waits, but a login may be the only probe that there can be.
        if cluster.outlook().opens_at(self.route.outage_timeout.get()).is_some_and(|opens| opens <= began) {
            return match cluster.probe(&login).await {
                None | Some(Err(DialError::Unreachable { .. })) => Err(Denied::Fault(cluster.unavailable().into())),
                Some(outcome) => self.checked(&login, settings, outcome).await,
            };
        }
        let mut full = None;
        let check = async {
            let is_guess = !self.account.logins.lock().remembers(offered);
            let _guessing = OptionFuture::from(is_guess.then(|| self.account.guessing.lock())).await;
            loop {
                if let Some(known) = recall(if full.is_some() { Freshness::Any } else { self.freshness() }) {
                    return known;
                }
                if full.is_some() {
                    tokio::time::sleep(FULL_SERVER_PAUSE).await;
                }
                let _one_of_few = OptionFuture::from(is_guess.then(|| self.pools.guesses.acquire())).await;
                let _checking = self.account.checking.lock().await;
                if let Some(known) = recall(self.freshness()) {
                    return known;
                }
                match cluster.connect(&login).await {
                    Err(DialError::Unreachable { .. }) => full = None,
                    Err(DialError::Refused(error)) if error.code().is_class(b"53") => full = Some(error),
                    outcome => return self.checked(&login, settings, outcome).await,
                }
            }
        };
        let outcome = cluster.within(began, &login, check).await;
        let refusal = full.map_or(Refusal::Unavailable, Refusal::ServerFull);
        outcome.or_else(|| recall(Freshness::Any)).unwrap_or_else(|| Err(Denied::Fault(self.pools.fault(refusal))))
    }

    /// Has the pool log in with a credential from the settings.
    pub fn configure(&self, credential: Credential) {
        self.account.logins.lock().accept(credential, Instant::now());
    }

    fn freshness(&self) -> Freshness {
        match self.pools.cluster.outlook().is_away() {
            true => Freshness::Any,
            false => Freshness::Within(self.settings.auth.login_cache.get().unwrap_or_default()),
        }
    }

    fn recall(
        &self,
        offered: &Credential,
        settings: &Settings,
        freshness: Freshness,
    ) -> Option<Result<Admitted, Denied>> {
        let logins = self.account.logins.lock();
        if logins.asks_password && *offered == Credential::None {
            return Some(Err(Denied::NeedsPassword));
        }
        let greeting = logins.recall(offered, settings, freshness, Instant::now())?;
        Some(Ok(Admitted { greeting, trusted: logins.is_trusted(), connection: None }))
    }

    /// Learns from the server's answer to a client's own login.
    async fn checked(
        &self,
        login: &Login,
        settings: &Settings,
        outcome: Result<Connection, DialError>,
    ) -> Result<Admitted, Denied> {
        self.pools.observe();
        let is_pooled = login.startup.replication.is_none();
        let connection = outcome.map_err(|error| {
            if is_pooled {
                self.note_refusal(&login.credential, &error);
            }
            match error {
                DialError::NeedsPassword => Denied::NeedsPassword,
                DialError::Refused(error) => Denied::Fault(error.into()),
                DialError::Unreachable { .. } => Denied::Fault(self.pools.cluster.unavailable().into()),
            }
        })?;
        let (greeting, trusted) = (connection.reported.clone(), connection.trusted);
        if !is_pooled {
            return Ok(Admitted { greeting, trusted, connection: Some(Box::new(connection)) });
        }
        // Closed first, so that it is gone before the pool dials for this client.
        connection.close().await;
        let now = Instant::now();
        {
            let mut logins = self.account.logins.lock();
            logins.accept(if trusted { Credential::None } else { login.credential.clone() }, now);
            logins.greeted(settings, greeting.clone(), now);
        }
        self.pools.update(|ledger, orders| ledger.deny(self.id, None, now, orders));
        Ok(Admitted { greeting, trusted, connection: None })
    }

    /// Learns from a check or a probe that the server turned away.
    pub(super) fn note_refusal(&self, credential: &Credential, refusal: &DialError) {
        let error = match refusal {
            DialError::Unreachable { .. } => return,
            DialError::NeedsPassword => {
                self.account.logins.lock().asks_password = true;
                Notice::wrong_password(&self.key.user)
            }
            DialError::Refused(error) if error.code().is_class(b"28") || error.code() == SqlState::UNKNOWN_DATABASE => {
                error.clone()
            }
            // The client's own startup parameters may be to blame, so other clients are only checked again.
            DialError::Refused(_) => return self.account.logins.lock().doubt(credential),
        };
        if let Some(error) = self.refused(credential, error) {
            self.pools.update(|ledger, orders| ledger.deny(self.id, Some(error), Instant::now(), orders));
        }
    }

    /// Gives `error` back if it was the remembered credential that the server refused.
    pub(super) fn refused(&self, credential: &Credential, error: Notice) -> Option<Notice> {
        if self.account.logins.lock().refuse(credential)? {
            let message = format!("the server now refuses the remembered login of {}: {error}", self.key);
            self.pools.cluster.raise(EventKind::Error, message);
        }
        Some(error)
    }
}
