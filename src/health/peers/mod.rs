//! The other replicas, and the requests that the gateways send them.

mod name;
mod remote;
mod set;

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
pub use remote::{Call, EventStream, KEEP_ALIVE, NoAnswer, PEER_TIMEOUT, Remote, Report, SENDER};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
pub use set::{Peer, PeerSet};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tracing::warn;

use crate::config;
use crate::resilience::RateLimiter;

/// How long a client or a message waits for the peers.
const TIMEOUT: Duration = Duration::from_secs(1);
/// Requests in flight to each peer. The limit is per peer, so that a silent one holds up no other.
const MAX_QUESTIONS: usize = 16;
/// Allowed for a question to arrive, since replicas share no clock.
const TRANSIT: Duration = Duration::from_millis(50);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

/// The body of `POST /peer`. The answer is `found`, true or false.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(tag = "ask", rename_all = "snake_case")]
pub enum Question {
    Cancel {
        pid: i32,
        secret: i32,
    },
    /// The answer also has the client's `location`.
    Locate {
        pid: i32,
        terminates: bool,
    },
    Interrupt {
        pid: i32,
        terminates: bool,
    },
    Troubled {
        address: IpAddr,
        within_ms: u64,
    },
}

pub struct Peers {
    id: u128,
    set: Mutex<Option<Arc<PeerSet>>>,
    /// By URL, while a request to it is in flight.
    permits: Mutex<HashMap<String, Weak<Semaphore>>>,
    warnings: Mutex<RateLimiter>,
}

impl Default for Peers {
    fn default() -> Self {
        let warnings = Mutex::new(RateLimiter::new(WARNING_INTERVAL, 1));
        Self { id: fastrand::u128(..), set: Mutex::default(), permits: Mutex::default(), warnings }
    }
}

impl Peers {
    pub fn configure(&self, settings: Option<&config::Admin>) {
        *self.set.lock() = settings.and_then(|settings| PeerSet::new(settings, self.id)).map(Arc::new);
    }

    pub fn is_empty(&self) -> bool {
        self.set.lock().is_none()
    }

    /// The peers and the token as they are now, which a reload does not change.
    pub fn current(&self) -> Option<Arc<PeerSet>> {
        self.set.lock().clone()
    }

    /// Whether a request with this [`SENDER`] came from this very replica.
    pub fn is_own(&self, sender: &[u8]) -> bool {
        sender == self.id.to_string().as_bytes()
    }

    /// Passes on a cancel that this replica does not know, and says whether its owner has dealt with it.
    pub async fn cancel(&self, pid: i32, secret: i32) -> bool {
        self.any(|| Question::Cancel { pid, secret }).await
    }

    /// Where the client with this id is, as the peer that has it says.
    pub async fn locate(&self, pid: i32, terminates: bool) -> Option<Value> {
        self.first(|| Question::Locate { pid, terminates }).await?.remove("location")
    }

    /// Has the peer with this client cancel or terminate it, and says whether one has.
    pub async fn interrupt(&self, pid: i32, terminates: bool) -> bool {
        self.any(|| Question::Interrupt { pid, terminates }).await
    }

    /// Whether a peer has had an outage, or sent `address` a signal, in the last `within`.
    pub async fn postgres_failed_within(&self, address: IpAddr, within: Duration) -> bool {
        let asked = Instant::now();
        let ask = |transit: Duration| {
            self.any(move || {
                let within = within.saturating_add(asked.elapsed() + transit);
                Question::Troubled { address, within_ms: within.as_millis().try_into().unwrap_or(u64::MAX) }
            })
        };
        // A question that took longer to arrive may have missed the failure, so it is asked again with more room.
        ask(TRANSIT).await || ((TRANSIT..TIMEOUT).contains(&asked.elapsed()) && ask(TIMEOUT).await)
    }

    async fn any(&self, question: impl Fn() -> Question + Sync) -> bool {
        self.first(question).await.is_some()
    }

    /// The first answer that is a yes.
    async fn first(&self, question: impl Fn() -> Question + Sync) -> Option<Report> {
        let set = self.current()?;
        let started = Instant::now();
        let peers = set.members(TIMEOUT / 2).await;
        let limit = TIMEOUT.saturating_sub(started.elapsed());
        let answers: FuturesUnordered<_> = peers.into_iter().map(|peer| self.ask(peer, &question, limit)).collect();
        answers.filter_map(std::future::ready).next().await
    }

    async fn ask(&self, peer: Peer, question: &(impl Fn() -> Question + Sync), limit: Duration) -> Option<Report> {
        let answer = async {
            let remote = peer.remote?;
            let permits = self.permits(&remote.url);
            let _permit = permits.acquire().await;
            remote.ask(json!(question())).await
        };
        match timeout(limit, answer).await.unwrap_or(Err(NoAnswer::Silent)) {
            Ok(report) => return Some(report).filter(|it| it.get("found").is_some_and(|found| found == true)),
            Err(NoAnswer::Itself) => {}
            // Anyone can send cancels, so they must not be able to fill the log.
            Err(_) if !self.warnings.lock().spend(Instant::now()) => {}
            Err(why) => warn!(peer = peer.label, %why, "could not ask a peer"),
        }
        None
    }

    fn permits(&self, url: &str) -> Arc<Semaphore> {
        let mut all = self.permits.lock();
        all.get(url).and_then(Weak::upgrade).unwrap_or_else(|| {
            let permits = Arc::new(Semaphore::new(MAX_QUESTIONS));
            all.retain(|_, permits| permits.strong_count() > 0);
            all.insert(url.to_owned(), Arc::downgrade(&permits));
            permits
        })
    }
}
