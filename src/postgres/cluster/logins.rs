//! The logins that are under way. One that waits for a lock has a backend, which outlives a closed socket. So riprap
//! never hangs up on a login while its server answers. Instead it waits longer and longer before it starts another.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::sleep;

use super::connection::{Connection, DialError};
use super::dial::{Dialler, NO_ANSWER, is_answering, step_timeout};
use super::handshake::{Login, Needs};
use crate::config::Address;
use crate::net::ServerAddress;

/// The pause before another login, once two hang that nobody waits for any more. It doubles with each further one.
const FIRST_PAUSE: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(50);

#[derive(Clone, Default)]
pub(super) struct Logins(Arc<Mutex<Vec<Pending>>>);

struct Pending {
    login: Arc<Login>,
    address: ServerAddress,
    id: u64,
    began: Instant,
    /// It is overdue, although its server answers.
    is_hung: bool,
    /// riprap has since moved to another server, which may be what now answers at `address`.
    is_outdated: bool,
    /// When its caller stopped waiting.
    abandoned: Option<Instant>,
}

/// Lists a login until it is dropped.
struct Entry {
    logins: Logins,
    id: u64,
}

impl Logins {
    /// Fails if the server stops answering. If this is dropped, the login goes on, and its connection is closed.
    pub async fn dial(
        &self,
        dialler: Arc<Dialler>,
        (server, address): (&Address, ServerAddress),
        login: Arc<Login>,
        needs: Needs,
    ) -> Result<Connection, DialError> {
        while self.next_turn(address, &login).is_some_and(|turn| Instant::now() < turn) {
            sleep(POLL).await;
        }
        let opened = dialler.open(server, address, &login).await?;
        let (entry, (mut sender, receiver)) = (self.add(address, login.clone()), oneshot::channel());
        tokio::spawn(async move {
            let mut watched = pin!(async {
                tokio::select! {
                    outcome = dialler.log_in(opened, &login, needs) => outcome,
                    () = entry.until_server_is_silent(address, &login) => Err(DialError::unreachable(NO_ANSWER)),
                }
            });
            let unwanted = tokio::select! {
                outcome = &mut watched => sender.send(outcome).err(),
                () = sender.closed() => {
                    entry.update(|pending| pending.abandoned = Some(Instant::now()));
                    Some(watched.await)
                }
            };
            unwanted.into_iter().flatten().for_each(Connection::spawn_close);
        });
        receiver.await.map_err(DialError::unreachable)?
    }

    /// The logins that hang at `address`, or at any if that is `None`, each with when it began.
    pub fn hung(&self, address: Option<ServerAddress>) -> Vec<(Arc<Login>, Instant)> {
        let is_hung =
            |it: &&Pending| it.is_hung && !it.is_outdated && address.is_none_or(|address| address == it.address);
        self.0.lock().iter().filter(is_hung).map(|it| (it.login.clone(), it.began)).collect()
    }

    /// Stops counting the logins that began before the dial which has found another server.
    pub fn outdate(&self, before: Instant) {
        self.0.lock().iter_mut().for_each(|it| it.is_outdated |= it.began < before);
    }

    /// When another login may start, unless it need not wait.
    fn next_turn(&self, address: ServerAddress, login: &Login) -> Option<Instant> {
        let all = self.0.lock();
        let alike = all.iter().filter(|it| !it.is_outdated && it.address == address && it.login.is_like(login));
        let abandoned = alike.filter_map(|it| it.abandoned);
        let doublings = abandoned.clone().count().checked_sub(2)?;
        Some(abandoned.max()? + FIRST_PAUSE * (1 << doublings.min(16)))
    }

    fn add(&self, address: ServerAddress, login: Arc<Login>) -> Entry {
        let mut all = self.0.lock();
        let id = all.last().map_or(0, |last| last.id + 1);
        all.push(Pending {
            login,
            address,
            id,
            began: Instant::now(),
            is_hung: false,
            is_outdated: false,
            abandoned: None,
        });
        Entry { logins: self.clone(), id }
    }
}

impl Entry {
    fn update(&self, change: impl FnOnce(&mut Pending)) {
        self.logins.0.lock().iter_mut().find(|it| it.id == self.id).map(change);
    }

    async fn until_server_is_silent(&self, address: ServerAddress, login: &Login) {
        sleep(step_timeout(login) / 2).await;
        let is_unwanted = |it: &Pending| it.id == self.id && it.is_outdated && it.abandoned.is_some();
        while !self.logins.0.lock().iter().any(is_unwanted) && is_answering(address, login).await {
            self.update(|pending| pending.is_hung = true);
            sleep(step_timeout(login)).await;
        }
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        self.logins.0.lock().retain(|it| it.id != self.id);
    }
}
