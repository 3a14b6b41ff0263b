//! Clients that keep working while a test crashes and restarts the servers.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use tokio::task::JoinSet;

use super::{Wire, wait_until};

/// How long `./scripts/soak` asks a soak to run. Without it a soak has each fault once.
pub fn soak_length() -> Duration {
    std::env::var("SOAK").map_or(Duration::ZERO, |length| humantime::parse_duration(&length).unwrap())
}

/// One client's count of successes, and whether it is to stop.
#[derive(Clone)]
pub struct Progress {
    stopping: Arc<AtomicBool>,
    successes: Arc<AtomicU32>,
}

impl Progress {
    pub fn is_running(&self) -> bool {
        !self.stopping.load(Relaxed)
    }

    pub fn succeeded(&self) {
        self.successes.fetch_add(1, Relaxed);
    }
}

pub struct Load<T> {
    progress: Vec<Progress>,
    clients: JoinSet<T>,
}

impl<T: Send + 'static> Load<T> {
    /// Runs `work` for each client, with its number.
    pub fn start<F>(clients: Vec<Wire>, work: impl Fn(u32, Wire, Progress) -> F) -> Self
    where
        F: Future<Output = T> + Send + 'static,
    {
        let mut load = Self { progress: Vec::new(), clients: JoinSet::new() };
        for (number, client) in (0..).zip(clients) {
            let progress = Progress { stopping: Arc::default(), successes: Arc::default() };
            load.clients.spawn(work(number, client, progress.clone()));
            load.progress.push(progress);
        }
        load
    }

    /// Waits until every client has had several more successes.
    pub async fn wait_for_progress(&mut self) {
        self.progress.iter().for_each(|progress| progress.successes.store(0, Relaxed));
        wait_until("every client to make progress", async || {
            assert!(self.clients.try_join_next().is_none(), "a client failed");
            self.progress.iter().all(|progress| progress.successes.load(Relaxed) >= 10)
        })
        .await;
    }

    pub async fn finish(self) -> Vec<T> {
        self.progress.iter().for_each(|progress| progress.stopping.store(true, Relaxed));
        self.clients.join_all().await
    }
}
