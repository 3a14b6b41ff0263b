//! Whether a client may try to log in from where it is: TLS, its certificate, and the HBA rules.

use std::io;
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::shared::{Prepared, Shared};
use super::{roles, waiting};
use crate::config::ClientCert;
use crate::net::tls::Subject;
use crate::net::{ClientAddress, Stream, accounts, hosts};
use crate::postgres::auth::hba::{CertificateCheck, Client, Facts, Hba, Method, Missing, Rule};
use crate::postgres::pool::PoolKey;
use crate::postgres::signal::Fault;
use crate::postgres::wire::startup::Startup;
use crate::postgres::wire::{Notice, SqlState, text};

/// A look-up of a name holds a thread, and cannot be interrupted.
static LOOK_UPS: Semaphore = Semaphore::const_new(32);
const LOOK_UP_TIMEOUT: Duration = Duration::from_secs(30);

/// What the checks found, for a client that passed them.
#[derive(Clone, Copy)]
pub(super) struct Access {
    /// Of the rule that matched, if there are rules.
    pub method: Option<Method>,
    /// Its certificate or its system user shows that it is the user that it names.
    pub is_identified: bool,
}

pub(super) struct AccessCheck<'a> {
    shared: &'a Shared,
    prepared: &'a Prepared,
    stream: &'a Stream,
    startup: &'a Startup,
    address: ClientAddress,
    client: Client<'a>,
}

impl Access {
    pub fn needs_password(self) -> bool {
        matches!(self.method, Some(Method::Password | Method::Scram))
    }

    pub fn waives_password(self) -> bool {
        self.method.is_some_and(Method::waives_password)
    }
}

impl<'a> AccessCheck<'a> {
    pub fn new(
        shared: &'a Shared,
        prepared: &'a Prepared,
        stream: &'a Stream,
        address: ClientAddress,
        startup: &'a Startup,
    ) -> Self {
        let is_physical = startup.replication.as_deref().is_some_and(|kind| kind != b"database");
        let client = Client {
            user: &startup.user,
            database: (!is_physical).then_some(&startup.database),
            address: address.ip(),
            is_tls: stream.is_tls(),
            facts: Facts::default(),
        };
        Self { shared, prepared, stream, startup, address, client }
    }

    pub async fn run(mut self) -> Result<Access, Fault> {
        let is_identified = self.check_tls()?;
        let Some(hba) = &self.prepared.hba else { return Ok(Access { method: None, is_identified }) };
        let rule = self.answer(hba, |client| hba.find(client)).await?.ok_or_else(|| self.client.unmatched())?;
        let requirement = rule.requirement();
        let is_identified = match requirement.method {
            Method::Reject => {
                tracing::info!(address = %self.address, rule = %rule.place(), "an HBA rule rejects a client");
                return Err(self.client.rejected().into());
            }
            Method::Peer => {
                let uid = self.address.uid();
                let name = look_up("system user", move || uid.map_or(Ok(None), accounts::user_name)).await?;
                self.identify(hba, rule, name.as_slice(), "Peer").await?
            }
            _ if requirement.certificate == CertificateCheck::VerifyFull => {
                let names = self.certificate_names(requirement.uses_subject)?;
                self.identify(hba, rule, &names, "certificate").await?
            }
            _ if requirement.certificate == CertificateCheck::VerifyCa => self.subject().map(|_| is_identified)?,
            _ => is_identified,
        };
        Ok(Access { method: Some(requirement.method), is_identified })
    }

    /// Applies `[postgres.tls]`, and says whether that identified the client. A Unix socket has no TLS, and is exempt.
    fn check_tls(&self) -> Result<bool, Fault> {
        let tls = &self.prepared.settings.tls;
        let mode = tls.clients.as_ref().map_or(ClientCert::Optional, |clients| clients.mode);
        if self.stream.socket().is_unix() {
            return Ok(false);
        }
        if (tls.require || mode != ClientCert::Optional) && !self.stream.is_tls() {
            return Err(unauthorized("riprap requires TLS here", "Connect with sslmode=require."));
        }
        match mode {
            ClientCert::Optional => Ok(false),
            ClientCert::VerifyCa => self.subject().map(|_| false),
            ClientCert::VerifyFull => match self.certificate_names(false)? {
                names if names.iter().any(|name| name.as_bytes() == self.client.user) => Ok(true),
                names => Err(self.mismatch("certificate", &names)),
            },
        }
    }

    /// The handshake has checked any certificate against `client_ca`.
    fn subject(&self) -> Result<Subject, Fault> {
        let missing =
            || Notice::fatal(SqlState::INVALID_AUTHORIZATION, "connection requires a valid client certificate");
        Ok(self.stream.peer_certificate().and_then(Subject::of).ok_or_else(missing)?)
    }

    fn certificate_names(&self, uses_subject: bool) -> Result<Vec<String>, Fault> {
        let (subject, settings) = (self.subject()?, &self.prepared.settings.tls.clients);
        let name = if uses_subject { subject.distinguished_name() } else { subject.common_name() };
        let has_dns_names = !uses_subject && settings.as_ref().is_some_and(|clients| clients.has_dns_names);
        let dns_names = subject.dns_names().iter().filter(|_| has_dns_names).cloned();
        Ok(name.map(String::from).into_iter().chain(dns_names).collect())
    }

    /// True if `rule` lets any of `names` be the client's user, and otherwise an error.
    async fn identify(&mut self, hba: &Hba, rule: &Rule, names: &[String], method: &str) -> Result<bool, Fault> {
        for name in names {
            if self.answer(hba, |client| hba.allows(rule, name.as_bytes(), client)).await? {
                return Ok(true);
            }
        }
        Err(self.mismatch(method, names))
    }

    fn mismatch(&self, method: &str, names: &[String]) -> Fault {
        let user = &*text(self.client.user);
        tracing::info!(address = %self.address, user, ?names, "a client's identity may not log in as this user");
        failed(method, self.client.user)
    }

    /// Puts `question` to the rules, and looks up each fact that its answer needs.
    async fn answer<T>(&mut self, hba: &Hba, question: impl Fn(&Client<'_>) -> Result<T, Missing>) -> Result<T, Fault> {
        loop {
            match question(&self.client) {
                Ok(answer) => return Ok(answer),
                Err(Missing::HostName(address)) => {
                    let name = look_up("host name", move || Ok(hosts::confirmed_name(address))).await?;
                    self.client.facts.host_name = Some(name);
                }
                Err(Missing::Interfaces) => {
                    self.client.facts.interfaces = Some(look_up("network", hosts::interfaces).await?);
                }
                Err(Missing::Roles) => {
                    let Startup { user, database, .. } = self.startup;
                    let key = PoolKey { user: user.clone(), database: database.clone(), is_for_auth: false };
                    let (mut pool, prepared) = (self.shared.clusters.pool(&key), self.prepared);
                    let find = |pool| roles::find(prepared, hba, pool, self.client.database.is_some());
                    let roles = waiting::run(self.shared, self.stream.socket(), &mut pool, find).await??;
                    self.client.facts.roles = Some(roles);
                }
            }
        }
    }
}

/// A failure refuses the client, since the rule that could not be matched might have.
async fn look_up<T: Send + 'static>(
    what: &str,
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> Result<T, Fault> {
    let look_up = async {
        let permit = LOOK_UPS.acquire().await;
        spawn_blocking(move || (work(), permit).0).await?
    };
    let outcome = timeout(LOOK_UP_TIMEOUT, look_up).await.unwrap_or_else(|elapsed| Err(elapsed.into()));
    outcome.map_err(|error| {
        let message = format!("riprap could not look up the client's {what} for its HBA rules: {error}");
        Notice::fatal(SqlState::INVALID_AUTHORIZATION, message).into()
    })
}

/// Postgres's wording for a method that asks for no password.
pub(super) fn failed(method: &str, user: &[u8]) -> Fault {
    let message = format!("{method} authentication failed for user \"{}\"", text(user));
    Notice::fatal(SqlState::INVALID_AUTHORIZATION, message).into()
}

/// The advice goes in the message, because at login many drivers show no hint.
pub(super) fn unauthorized(message: &str, advice: &str) -> Fault {
    Notice::fatal(SqlState::INVALID_AUTHORIZATION, format!("{message}. {advice}")).into()
}
