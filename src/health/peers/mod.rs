//! The other replicas, and the two questions that the gateways put to them.

mod circle;
mod name;
mod remote;
mod stream;

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

pub use circle::{Circle, Peer};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
pub use remote::{Call, NoAnswer, Remote, Report, SENDER, SILENCE};
use serde::{Deserialize, Serialize};
use serde_json::json;
pub use stream::{EventStream, KEEP_ALIVE};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tracing::warn;

use crate::config;

/// How long a client or a message waits for the peers.
const PATIENCE: Duration = Duration::from_secs(1);
/// Questions in flight to one peer. Each has its own, so that a silent one holds up no other.
const MAX_QUESTIONS: usize = 16;
/// Allowed for a question to arrive, since replicas share no clock.
const TRANSIT: Duration = Duration::from_millis(50);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

/// The body of `POST /peer`. The answer is `found`, true or false.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(tag = "ask", rename_all = "snake_case")]
pub enum Question {
    Cancel { pid: i32, secret: i32 },
    Troubled { address: IpAddr, within_ms: u64 },
}

pub struct Peers {
    id: u128,
    circle: Mutex<Option<Arc<Circle>>>,
    /// By URL, while a question is on its way there.
    turns: Mutex<HashMap<String, Weak<Semaphore>>>,
    warned: Mutex<Option<Instant>>,
}

impl Default for Peers {
    fn default() -> Self {
        Self { id: fastrand::u128(..), circle: Mutex::default(), turns: Mutex::default(), warned: Mutex::default() }
    }
}

impl Peers {
    pub fn configure(&self, settings: Option<&config::Admin>) {
        *self.circle.lock() = settings.and_then(|settings| Circle::new(settings, self.id)).map(Arc::new);
    }

    pub fn is_empty(&self) -> bool {
        self.circle.lock().is_none()
    }

    /// The peers and the token as they are now, which a reload does not change.
    pub fn circle(&self) -> Option<Arc<Circle>> {
        self.circle.lock().clone()
    }

    /// Whether a request with this [`SENDER`] came from this very replica.
    pub fn is_own(&self, sender: &[u8]) -> bool {
        sender == self.id.to_string().as_bytes()
    }

    /// Passes on a cancel that this replica does not know, and says whether its owner has dealt with it.
    pub async fn cancel(&self, pid: i32, secret: i32) -> bool {
        self.any(|| Question::Cancel { pid, secret }).await
    }

    /// Whether a peer has had an outage, or sent `address` a signal, in the last `within`.
    pub async fn troubled(&self, address: IpAddr, within: Duration) -> bool {
        let asked = Instant::now();
        self.any(|| {
            let within = within.saturating_add(asked.elapsed() + TRANSIT);
            Question::Troubled { address, within_ms: within.as_millis().try_into().unwrap_or(u64::MAX) }
        })
        .await
    }

    /// Ends at the first yes.
    async fn any(&self, question: impl Fn() -> Question + Sync) -> bool {
        let Some(circle) = self.circle() else {
            return false;
        };
        let started = Instant::now();
        let peers = circle.members(PATIENCE / 2).await;
        let patience = PATIENCE.saturating_sub(started.elapsed());
        let mut answers: FuturesUnordered<_> =
            peers.into_iter().map(|peer| self.ask(peer, &question, patience)).collect();
        while let Some(found) = answers.next().await {
            if found {
                return true;
            }
        }
        false
    }

    async fn ask(&self, peer: Peer, question: &(impl Fn() -> Question + Sync), patience: Duration) -> bool {
        let answer = async {
            let remote = peer.remote?;
            let turns = self.turns(&remote.url);
            let _turn = turns.acquire().await;
            remote.post("/peer", json!(question())).await
        };
        match timeout(patience, answer).await.unwrap_or(Err(NoAnswer::Silent)) {
            Ok(report) => return report.get("found").is_some_and(|found| found == true),
            Err(NoAnswer::Itself) => {}
            Err(why) => self.warn(&peer.label, &why),
        }
        false
    }

    fn turns(&self, url: &str) -> Arc<Semaphore> {
        let mut all = self.turns.lock();
        all.get(url).and_then(Weak::upgrade).unwrap_or_else(|| {
            let turns = Arc::new(Semaphore::new(MAX_QUESTIONS));
            all.retain(|_, turns| turns.strong_count() > 0);
            all.insert(url.to_owned(), Arc::downgrade(&turns));
            turns
        })
    }

    /// Anyone can send cancels, so they must not be able to fill the log.
    fn warn(&self, peer: &str, why: &NoAnswer) {
        let mut warned = self.warned.lock();
        if warned.is_none_or(|at| at.elapsed() >= WARNING_INTERVAL) {
            *warned = Some(Instant::now());
            warn!(peer, %why, "could not ask a peer");
        }
    }
}
