//! Having a client prove who it is, and the server accept a login for it.

use std::sync::Arc;

use super::access::{Access, failed, unauthorized};
use super::password::{AuthExchange, Proved};
use super::shared::{Prepared, Shared};
use super::{own_logins, verifier, waiting};
use crate::config::{AuthMethod, Secret};
use crate::net::{ClientAddress, accounts};
use crate::postgres::auth::hba::Method;
use crate::postgres::auth::scram::Verifier;
use crate::postgres::auth::{Credential, PasswordHash, ServerCheck};
use crate::postgres::pool::{Admission, Admitted, LoginCheck, Pool, PoolKey};
use crate::postgres::session::Settings;
use crate::postgres::signal::Fault;
use crate::postgres::wire::startup::Startup;
use crate::postgres::wire::{Notice, SqlState, text};

/// A reload may replace `pool` while the login waits.
pub(super) struct Request {
    pub startup: Startup,
    pub settings: Settings,
    pub pool: Arc<Pool>,
}

/// A password that the client has given already, or why it cannot be used.
type Given = Result<Credential, Fault>;

pub(super) struct Authenticator<'a> {
    shared: &'a Shared,
    prepared: &'a Prepared,
    address: ClientAddress,
    exchange: &'a mut AuthExchange,
    access: Access,
    given: Option<Given>,
}

impl<'a> Authenticator<'a> {
    pub fn new(
        shared: &'a Shared,
        prepared: &'a Prepared,
        address: ClientAddress,
        exchange: &'a mut AuthExchange,
        access: Access,
    ) -> Self {
        Self { shared, prepared, address, exchange, access, given: None }
    }

    /// The console's token, if the client has it. A client that may mean the console is asked for its password before
    /// any server is asked, since only the password tells the console from a database of its name.
    pub async fn ask_for_token(&mut self, key: &PoolKey) -> Result<Option<Secret>, Fault> {
        let Some(token) = self.shared.console.token_for(&key.database) else { return Ok(None) };
        self.given = Some(match self.prepared.settings.auth.method {
            AuthMethod::Passthrough if !self.may_send_cleartext() => return Ok(None),
            AuthMethod::Passthrough => match self.exchange.password().await {
                Ok(Credential::Password(password)) if token.is(&password) => return Ok(Some(token)),
                // An empty password will do for a server that asks for none.
                Err(Fault::Plain(error)) if error.code() == SqlState::INVALID_PASSWORD => Err(error.into()),
                outcome => Ok(outcome?),
            },
            AuthMethod::Scram => {
                let pool = self.shared.clusters.pool(key);
                let (hash, found) = verifier::find_soon(self.shared, self.prepared, &pool).await;
                match (self.prove(&pool, hash, Some(token)).await, found) {
                    (Ok(Proved::Token(token)), _) => return Ok(Some(token)),
                    (_, Err(fault)) | (Err(fault), _) => return Err(fault),
                    (Ok(Proved::Password(credential)), Ok(())) => Ok(credential),
                }
            }
        });
        Ok(None)
    }

    pub async fn run(mut self, request: &mut Request) -> Result<Admitted, Fault> {
        let _ = self.exchange.socket().retune(request.pool.route.keepalive.get());
        if self.access.waives_password()
            && let Some(admitted) = self.without_password(request).await?
        {
            return Ok(admitted);
        }
        let admitted = match self.prepared.settings.auth.method {
            AuthMethod::Passthrough => self.pass_through(request).await?,
            AuthMethod::Scram => self.scram(request).await?,
        };
        Ok(admitted.ok_or_else(|| Notice::wrong_password(&request.startup.user))?)
    }

    /// For `trust`, `peer` and `cert`. `None` if the client must give its password all the same. A password that the
    /// pool remembers from another client is never used for this one.
    async fn without_password(&self, request: &mut Request) -> Admission {
        let (auth, users, user) = (&self.prepared.settings.auth, &self.prepared.users, &request.startup.user);
        let is_known = |pool| verifier::is_known(self.shared, self.prepared, pool);
        // As in PgBouncer, the users file and `auth_query` together list every user who may log in.
        if auth.method == AuthMethod::Scram
            && !waiting::run(self.shared, self.exchange.socket(), &mut request.pool, is_known).await??
        {
            tracing::info!(user = &*text(user), "neither the users file nor auth_query has this user");
            return Err(match self.access.method {
                Some(Method::Peer) => failed("Peer", user),
                Some(Method::Cert) => failed("certificate", user),
                _ => failed("\"trust\"", user),
            });
        }
        if request.pool.route.server_user.is_some() && !self.may_use_own_credential() {
            return Ok(None);
        }
        let credential = if self.may_use_own_credential() { users.credential(user) } else { Credential::None };
        let admitted = self.admit(request, &credential, self.may_use_own_credential()).await?;
        Ok(admitted.filter(|admitted| admitted.check == ServerCheck::Nothing || self.may_use_own_credential()))
    }

    async fn pass_through(&mut self, request: &mut Request) -> Admission {
        let mut outcome = self.admit(request, &Credential::None, false).await?;
        if outcome.is_none() {
            if !self.may_send_cleartext() {
                return Err(unauthorized(
                    "riprap does not take a password in clear text from another host without TLS",
                    "Connect with TLS (sslmode=require), or set postgres.auth.method to \"scram\", \
                     or, on a network that you trust, set postgres.auth.allow_cleartext.",
                ));
            }
            let password = if let Some(given) = self.given.take() { given? } else { self.exchange.password().await? };
            outcome = self.admit(request, &password, false).await?;
        }
        outcome.map(|admitted| self.ensure_checked(admitted.check).map(|()| admitted)).transpose()
    }

    /// Refuses a client whose password nobody has checked, unless the settings say that it needs none.
    fn ensure_checked(&self, check: ServerCheck) -> Result<(), Fault> {
        match check {
            ServerCheck::Password => Ok(()),
            _ if self.access.needs_password() => Err(unauthorized(
                "riprap's HBA rule asks for a password, but the server asks riprap for none and so checks none",
                "Have pg_hba.conf ask riprap's address for a password, or set postgres.auth.method to \"scram\".",
            )),
            _ if self.may_use_own_credential() => Ok(()),
            ServerCheck::Riprap | ServerCheck::RiprapOrNothing(_)
                if self.address.uid() == Some(accounts::own_uid()) =>
            {
                Ok(())
            }
            ServerCheck::Riprap | ServerCheck::RiprapOrNothing(_) => Err(unauthorized(
                "the server takes riprap's own certificate or system user in place of a password, so riprap cannot \
                 tell who is connecting",
                "Have pg_hba.conf ask for a password too, or have riprap check clients with postgres.auth.method = \
                 \"scram\" or a cert or peer rule, or set postgres.auth.allow_trust to let anyone in.",
            )),
            ServerCheck::Nothing if self.address.uid().is_some() => Ok(()),
            // Where other hosts can connect, a loopback client may be another proxy that serves them.
            ServerCheck::Nothing if self.address.is_local() && self.exchange.pending.is_local_only => Ok(()),
            ServerCheck::Nothing => Err(unauthorized(
                "the server asks riprap for no password, so riprap cannot tell who is connecting",
                "Have pg_hba.conf ask riprap's address for a password, or have riprap listen on loopback alone, \
                 or set postgres.auth.allow_trust to let anyone in.",
            )),
        }
    }

    async fn scram(&mut self, request: &mut Request) -> Admission {
        if let Some(given) = self.given.take() {
            return self.admit(request, &given?, true).await;
        }
        let look_up = |pool| verifier::find(self.shared, self.prepared, pool);
        let hash = waiting::run(self.shared, self.exchange.socket(), &mut request.pool, look_up).await??;
        let Proved::Password(credential) = self.prove(&request.pool, hash, None).await? else { return Ok(None) };
        self.admit(request, &credential, true).await
    }

    /// Has the client prove the password of `hash`, or else the console's `token`.
    async fn prove(&mut self, pool: &Pool, hash: PasswordHash, token: Option<Secret>) -> Result<Proved, Fault> {
        let (user, tls) = (&*pool.key.user, self.prepared.tls.as_ref());
        let proved = match hash.clone() {
            PasswordHash::Scram(verifier) => self.exchange.scram(user, verifier, tls, token).await?,
            PasswordHash::Md5(_) if self.access.method == Some(Method::Scram) => {
                tracing::warn!(
                    user = &*text(user),
                    "this user has only an MD5 hash, which cannot satisfy a scram-sha-256 rule; set its password again"
                );
                self.exchange.scram(user, Verifier::mock(user, b""), tls, token).await?
            }
            PasswordHash::Md5(hash) => self.exchange.md5(user, hash, token).await?,
        };
        let Proved::Password(credential) = proved else { return Ok(proved) };
        pool.account.set_last_hash(Some(hash));
        // The salt that riprap gives a plain password is not the server's, so the keys are of no use there.
        Ok(Proved::Password(match self.prepared.users.credential(user) {
            password @ Credential::Password(_) => password,
            _ => credential,
        }))
    }

    /// Under `server_user` the server never hears of the client, so only one that riprap `has_checked` gets in.
    async fn admit(&self, request: &mut Request, offered: &Credential, has_checked: bool) -> Admission {
        let (startup, settings, prepared) = (&request.startup, &request.settings, self.prepared);
        let admit = |pool: Arc<Pool>| async move {
            if pool.route.server_user.is_none() {
                return LoginCheck::new(pool, startup, settings, offered).run().await;
            } else if !has_checked {
                let message = "this route has a server_user, so the server cannot tell who is connecting";
                return Err(unauthorized(
                    message,
                    "Set postgres.auth.method to \"scram\", or use a cert or peer rule.",
                ));
            }
            let own = own_logins::credential(prepared, &pool);
            let is_same_role = *pool.key.user == *pool.destination.user();
            let credential = if own == Credential::None && is_same_role { offered } else { &own };
            let message = "the server asks for a password, and riprap has none for this route's server_user";
            let missing =
                || unauthorized(message, "Set the route's server_password, or put the password in the users file.");
            LoginCheck::new(pool, startup, settings, credential).run().await?.ok_or_else(missing).map(Some)
        };
        let mut admitted = waiting::run(self.shared, self.exchange.socket(), &mut request.pool, admit).await??;
        if let Some(Admitted { check, .. }) =
            admitted.as_mut().filter(|_| !has_checked && !self.may_use_own_credential())
            && let ServerCheck::RiprapOrNothing(server) = *check
        {
            let (database, replication) = (request.pool.destination.database(), startup.replication.as_deref());
            let is_trust = prepared.local_trust.covers(server, database, replication).await;
            *check = if is_trust { ServerCheck::Nothing } else { ServerCheck::Riprap };
        }
        Ok(admitted)
    }

    /// Whether riprap may use a secret or an identity of its own for a client that has given no password.
    fn may_use_own_credential(&self) -> bool {
        self.access.is_identified || self.prepared.settings.auth.allow_trust
    }

    fn may_send_cleartext(&self) -> bool {
        self.exchange.is_tls() || self.address.is_local() || self.prepared.settings.auth.allow_cleartext
    }
}
