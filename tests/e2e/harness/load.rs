//! Clients that keep working while a test does its worst to the servers.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use tokio::task::JoinSet;

use super::{Wire, wait_until};

/// One client's view of the load.
#[derive(Clone)]
pub struct Pace {
    stopping: Arc<AtomicBool>,
    successes: Arc<AtomicU32>,
}

impl Pace {
    pub fn goes_on(&self) -> bool {
        !self.stopping.load(Relaxed)
    }

    pub fn succeeded(&self) {
        self.successes.fetch_add(1, Relaxed);
    }
}

pub struct Load<T> {
    paces: Vec<Pace>,
    clients: JoinSet<T>,
}

impl<T: Send + 'static> Load<T> {
    /// Runs `work` for each client, with its number.
    pub fn start<F>(clients: Vec<Wire>, work: impl Fn(u32, Wire, Pace) -> F) -> Self
    where
        F: Future<Output = T> + Send + 'static,
    {
        let mut load = Self { paces: Vec::new(), clients: JoinSet::new() };
        for (number, client) in (0..).zip(clients) {
            let pace = Pace { stopping: Arc::default(), successes: Arc::default() };
            load.clients.spawn(work(number, client, pace.clone()));
            load.paces.push(pace);
        }
        load
    }

    /// Waits until every client has had several more successes.
    pub async fn progress(&mut self) {
        self.paces.iter().for_each(|pace| pace.successes.store(0, Relaxed));
        wait_until("every client to make progress", async || {
            assert!(self.clients.try_join_next().is_none(), "a client failed");
            self.paces.iter().all(|pace| pace.successes.load(Relaxed) >= 10)
        })
        .await;
    }

    pub async fn finish(self) -> Vec<T> {
        self.paces.iter().for_each(|pace| pace.stopping.store(true, Relaxed));
        self.clients.join_all().await
    }
}
