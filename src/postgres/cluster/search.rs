//! Logs in at every address of some servers at once, and says what the failures amount to.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::stream::{self, BoxStream, FuturesUnordered};
use futures_util::{FutureExt, StreamExt};

use super::checks::CheckEnd;
use super::choice::Identity;
use super::connection::{Condition, Connection, DialError};
use super::dial::Dialler;
use super::handshake::{Login, Needs};
use super::logins::Logins;
use crate::config::{Address, Target};
use crate::net::{ServerAddress, until};
use crate::postgres::wire::SqlState;

/// The dials to one server.
#[derive(Clone)]
pub(super) struct ServerDial {
    pub dialler: Arc<Dialler>,
    pub logins: Logins,
    pub server: Address,
    pub login: Arc<Login>,
    pub needs: Needs,
}

pub(super) struct Failure {
    /// The server's index in `servers`.
    pub index: usize,
    /// `None` if its name could not be looked up.
    pub address: Option<ServerAddress>,
    pub error: DialError,
}

pub(super) type Outcome = Result<Connection, Failure>;

/// What finding no usable server means.
pub(super) enum Verdict {
    /// Only this login is refused. If every server answered, the right one is among them, and so is up.
    Refused {
        error: DialError,
        have_all_answered: bool,
    },
    Outage {
        reasons: Vec<String>,
        is_shutting_down: bool,
    },
}

impl ServerDial {
    /// The outcome at each address that `select` leaves, as it arrives. Any address may lead to the newest primary, so
    /// all are tried. If any server will do, they are tried in order until one answers.
    pub fn run(self, select: impl FnOnce(&mut Vec<ServerAddress>) + Send + 'static) -> BoxStream<'static, Outcome> {
        let outcomes = async move {
            let mut addresses = match self.dialler.resolve(&self.server, &self.login).await {
                Ok(addresses) => addresses,
                Err(error) => return stream::iter([Err(self.failure(None, error))]).boxed(),
            };
            select(&mut addresses);
            if self.needs.target != Target::Any {
                return addresses.into_iter().map(|at| self.clone().dial(at)).collect::<FuturesUnordered<_>>().boxed();
            }
            let mut outcomes = Vec::new();
            for address in addresses {
                outcomes.push(self.clone().dial(address).await);
                if !outcomes.last().is_some_and(|last| last.as_ref().is_err_and(Failure::is_unreachable)) {
                    break;
                }
            }
            stream::iter(outcomes).boxed()
        };
        outcomes.flatten_stream().boxed()
    }

    async fn dial(self, address: ServerAddress) -> Outcome {
        let dial = self.logins.dial(self.dialler.clone(), (&self.server, address), self.login.clone(), self.needs);
        dial.await.map_err(|error| self.failure(Some(address), error))
    }

    fn failure(&self, address: Option<ServerAddress>, error: DialError) -> Failure {
        Failure { index: self.needs.index, address, error: error.at(&self.server) }
    }
}

/// Waits for all `dials`, but after each that succeeds no longer than its `patience`, if it has one.
pub(super) async fn gather(
    mut dials: BoxStream<'_, Outcome>,
    patience: impl Fn(&Connection) -> Option<Duration>,
) -> (Vec<Connection>, Vec<Failure>) {
    let (mut found, mut failures, mut deadline) = (Vec::new(), Vec::new(), None);
    while let Some(Some(outcome)) = until(deadline, dials.next()).await {
        match outcome {
            Ok(connection) => {
                deadline = deadline.into_iter().chain(patience(&connection).map(|wait| Instant::now() + wait)).min();
                found.push(connection);
            }
            Err(failure) => failures.push(failure),
        }
    }
    (found, failures)
}

impl Failure {
    pub fn is_unreachable(&self) -> bool {
        matches!(self.error, DialError::Unreachable { .. })
    }

    pub fn is_wrong_password(&self) -> bool {
        matches!(&self.error, DialError::Refused(error) if error.code() == SqlState::INVALID_PASSWORD)
    }

    /// The standby that answered in place of a primary.
    pub fn standby(&self) -> Option<&Identity> {
        match &self.error {
            DialError::Unreachable { condition: Condition::Standby(standby), .. } => Some(standby),
            _ => None,
        }
    }

    pub fn end_of_check(found: &[Connection], failures: &[Self]) -> CheckEnd {
        if !found.is_empty() || (!failures.is_empty() && failures.iter().all(Self::is_unreachable)) {
            CheckEnd::Done
        } else if failures.iter().any(Self::is_wrong_password) {
            CheckEnd::WrongPassword
        } else {
            CheckEnd::Refused
        }
    }

    /// Whether it is the failure of the server with this index, at this address.
    pub fn is_at(&self, place: Option<(usize, ServerAddress)>) -> bool {
        place.is_some_and(|(index, address)| self.index == index && self.address.is_none_or(|own| own == address))
    }
}

impl Verdict {
    /// `current` is where the server in use was reached. `reasons` are against the servers that did let riprap in.
    pub fn of(
        mut failures: Vec<Failure>,
        mut reasons: Vec<String>,
        current: Option<(usize, ServerAddress)>,
        servers: &[Address],
    ) -> Self {
        // A name may have an address at which nothing listens, as `localhost` often has.
        let answered: Vec<_> = failures.iter().filter(|it| !it.is_unreachable()).map(|it| it.index).collect();
        failures.retain(|it| !it.is_unreachable() || it.is_at(current) || !answered.contains(&it.index));
        failures.sort_by_key(|it| (!it.is_at(current), it.index));
        // A server refuses a login before it says whether it is a standby. So while the current server is down,
        // another server's refusal is not final.
        let current_is_down = failures.first().is_some_and(|it| it.is_at(current) && it.is_unreachable());
        let (mut refusal, mut is_shutting_down) = (None, false);
        for Failure { index, error, .. } in failures {
            match error {
                DialError::NeedsPassword => return Self::Refused { error, have_all_answered: false },
                DialError::Refused(error) if current_is_down => reasons.push(format!("{}: {error}", servers[index])),
                DialError::Refused(_) => refusal = refusal.or(Some(error)),
                DialError::Unreachable { why, condition } => {
                    reasons.push(why);
                    is_shutting_down |= condition == Condition::ShuttingDown;
                }
            }
        }
        match refusal {
            Some(error) => Self::Refused { error, have_all_answered: reasons.is_empty() },
            None => Self::Outage { reasons, is_shutting_down },
        }
    }
}
