//! Finds out what became of a pool's lost transactions.
//!
//! One task asks about all of them, on a connection outside the pool's cap: lost backends may fill the pool.

mod barrier;
mod server;
mod worker;

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use worker::Worker;

use super::Pool;
use crate::net::until;
use crate::postgres::continuity::{Finding, Hindrance, Inquiry};

/// It has one waiter for each client at most.
#[derive(Default)]
pub(super) struct LookUps {
    /// The waiters that the worker has not taken yet. `None` while there is no worker.
    queue: Mutex<Option<Vec<Waiter>>>,
    wake: Notify,
    /// Held while a barrier waits, which is on a second connection.
    barrier: Arc<tokio::sync::Mutex<()>>,
}

struct Waiter {
    inquiry: Inquiry,
    /// What to answer if time runs out. The answer is final once this is dropped.
    finding: watch::Sender<Finding>,
}

impl Pool {
    /// Answers within `outage_timeout` of the loss, not counting pauses. Dropping the future withdraws the inquiry.
    pub fn look_up(self: &Arc<Self>, inquiry: Inquiry) -> impl Future<Output = Finding> + Send + use<> {
        let pool = self.clone();
        async move {
            let _looking_up = pool.pools.recoveries.begin_look_up();
            let (since, limit) = (inquiry.since, pool.route.outage_timeout.get());
            let (finding, mut latest) = watch::channel(Finding::Unknown(Hindrance::NoServer));
            inquiry.commit.inspect(|mark| inquiry.backend.run.observe(mark));
            pool.enqueue(Waiter { inquiry, finding });

            let mut availability = pool.pools.cluster.monitor.watch();
            loop {
                let deadline = {
                    let availability = availability.borrow_and_update().of(&pool.key.database);
                    limit.filter(|_| !availability.is_paused()).map(|limit| availability.skip_pauses(since) + limit)
                };
                tokio::select! {
                    change = until(deadline, latest.changed()) => if !matches!(change, Some(Ok(()))) { break },
                    _ = availability.changed() => {}
                }
            }
            latest.borrow().clone()
        }
    }

    fn enqueue(self: &Arc<Self>, waiter: Waiter) {
        let start = || {
            tokio::spawn(Worker::new(self.clone()).run());
            Vec::new()
        };
        self.look_ups.queue.lock().get_or_insert_with(start).push(waiter);
        self.look_ups.wake.notify_one();
    }
}

impl Waiter {
    fn is_waiting(&self) -> bool {
        !self.finding.is_closed()
    }

    /// Sets the reason that the client is given if time runs out.
    fn note_delay(&self, reason: Hindrance) {
        // Only the end of the wait needs to wake the client.
        self.finding.send_if_modified(|finding| {
            *finding = Finding::Unknown(reason);
            false
        });
    }

    fn answer(self, finding: Finding) {
        self.finding.send_replace(finding);
    }
}
