//! Keeps a queue from expiring while riprap is the reason that nothing uses it, and [watches](watch) the dead-letter
//! queues among them.
//!
//! A policy's `expires` cannot be read, so every such queue is kept alive. Each user of a virtual host has three tasks:
//! [`renew`] declares the queues passively, which is enough for a classic queue, [`poll`] uses the quorum dead-letter
//! queues that are empty, and [`hold`] does the rest.

mod age;
mod alarm;
mod causes;
mod hold;
mod poll;
mod registry;
mod renew;
mod replay;
mod rotate;
mod stand_in;
mod status;
mod watch;

use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use causes::Causes;
use parking_lot::Mutex;
use registry::{Entry, Purpose, Registry};
pub use replay::Replayed;
pub use status::DeadLetterStatus;
use tokio::sync::Notify;
use tokio::sync::broadcast::error::RecvError;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::Services;
use crate::amqp::broker::Login;
use crate::amqp::retry::Policy;
use crate::amqp::wire::MAX_NAME;

const STOP_TIMEOUT: Duration = Duration::from_secs(2);

/// The queues to keep alive. Taking or dropping a guard does no I/O.
#[derive(Default)]
pub struct KeepAlive {
    registry: Arc<Mutex<Registry>>,
    has_new_account: Notify,
    alarm: Arc<alarm::Alarm>,
    tasks: TaskTracker,
    stop: CancellationToken,
}

/// Keeps a queue alive until dropped.
#[must_use]
pub struct Guard {
    _interest: Arc<()>,
}

impl KeepAlive {
    /// For as long as the queue's source has a consumer at `address`. The queue need not exist.
    pub fn dead_letter_queue(&self, login: &Arc<Login>, source: &Arc<Policy>, address: IpAddr) -> Guard {
        let consumed = |entry: &mut Entry| entry.consumed(source, address, Instant::now());
        self.guard(login, &source.dead_letter_queue(), Purpose::DeadLetters, consumed)
    }

    /// For as long as riprap has paused a consumer of the queue.
    pub fn source(&self, login: &Arc<Login>, queue: &[u8], keeps_order: bool) -> Guard {
        self.guard(login, queue, Purpose::Source { keeps_order }, |_| {})
    }

    pub fn dead_letter_queues(&self) -> Vec<DeadLetterStatus> {
        self.registry.lock().dead_letter_queues()
    }

    /// Replays the dead-letter queue of `queue`, if it is watched. Dropping the future does not stop the replay.
    pub async fn replay(&self, services: &Services, vhost: &str, queue: &str) -> Option<Replayed> {
        let (login, source) = self.registry.lock().watcher(vhost, queue, Instant::now())?;
        self.tasks.spawn(replay::run(services.clone(), login, source, self.stop.clone())).await.ok()
    }

    #[cfg(test)]
    pub fn has_source(&self) -> bool {
        self.registry.lock().has_source()
    }

    fn guard(&self, login: &Arc<Login>, queue: &[u8], purpose: Purpose, update: impl FnOnce(&mut Entry)) -> Guard {
        // With its suffix, a dead-letter queue's name may be too long for any queue.
        if queue.len() > MAX_NAME {
            return Guard { _interest: Arc::default() };
        }
        let mut registry = self.registry.lock();
        let entry = registry.entry(login, queue, purpose, Instant::now());
        update(entry);
        let guard = Guard { _interest: entry.interest() };
        if registry.has_unserved() {
            self.has_new_account.notify_one();
        }
        guard
    }

    /// Starts the tasks that do the work.
    pub async fn run(&self, services: &Services) -> Infallible {
        let mut notices = services.notices();
        loop {
            for account in self.registry.lock().take_unserved() {
                let (targets, to_hold) = tokio::sync::watch::channel(hold::Targets::default());
                let (registry, stop) = (self.registry.clone(), self.stop.clone());
                let renewer =
                    renew::Renewer::new(services.clone(), registry, account, targets, self.tasks.clone(), stop);
                self.tasks.spawn(renewer.run());
                self.tasks.spawn(poll::Poller::new(services.clone(), self.alarm.clone()).run(to_hold.clone()));
                self.tasks.spawn(hold::Holder::new(services.clone(), self.alarm.clone()).run(to_hold));
            }
            tokio::select! {
                () = self.has_new_account.notified() => {}
                notice = notices.recv() => match notice {
                    Ok(notice) => self.registry.lock().parked(&notice, Instant::now()),
                    Err(RecvError::Lagged(_) | RecvError::Closed) => self.registry.lock().recheck_all(Instant::now()),
                },
            }
        }
    }

    /// Call this before the process exits. Otherwise each quorum queue that is kept alive gets a duplicate.
    pub async fn stop(&self) {
        self.stop.cancel();
        self.tasks.close();
        // A broker that does not answer must not delay the exit.
        let _ = timeout(STOP_TIMEOUT, self.tasks.wait()).await;
    }
}
