//! What the tasks that park messages and keep queues alive share, including what they have read about queues.

use std::sync::Arc;
use std::time::{Duration, Instant};

use hashlink::LruCache;
use parking_lot::Mutex;
use tokio::sync::{Mutex as AsyncMutex, broadcast};

use super::dead_letter_queue::DeadLetterQueue;
use super::keep_alive::Causes;
use super::overflow::Overflow;
use crate::amqp::broker::{Arguments, Connection, Dialler, Error, Login, Options};
use crate::amqp::metrics::Metrics;
use crate::amqp::retry::Policy;
use crate::health::Health;

/// Beyond this many queues, the least recently used is forgotten.
const CAPACITY: usize = 16_384;
const MAX_NOTICES: usize = 1024;
/// A reading that the broker refuses writes to its log, so it is not repeated for this long.
const REFUSAL_PAUSE: Duration = Duration::from_secs(5 * 60);
/// Long, because publishing again during an alarm would only add duplicates.
const BLOCKED_TIMEOUT: Duration = Duration::from_secs(60 * 60);

#[derive(Clone)]
pub struct Services {
    pub dialler: Arc<Dialler>,
    pub health: Arc<Health>,
    pub metrics: Arc<Metrics>,
    queues: Arc<Mutex<LruCache<Key, Known>>>,
    notices: broadcast::Sender<Arc<Notice>>,
}

/// A virtual host, a user and a queue. What can be read depends on the user.
type Key = [Box<[u8]>; 3];

#[derive(Default)]
struct Known {
    /// With the time at which the reading began.
    arguments: Option<(Arc<Arguments>, Instant)>,
    as_dead_letter_queue: DeadLetterQueue,
    /// Locked for each publish, so that parkers do not disturb each other's counts.
    overflow: Arc<AsyncMutex<Overflow>>,
}

/// Tells the keep-alive task that messages were parked.
pub(super) struct Notice {
    pub login: Arc<Login>,
    /// The source's.
    pub policy: Arc<Policy>,
    pub count: u32,
    pub causes: Causes,
    /// Some of them failed during an outage.
    pub has_patient: bool,
    /// riprap has just created the dead-letter queue.
    pub is_new: bool,
}

impl Services {
    pub fn new(dialler: Dialler, health: Arc<Health>, metrics: Arc<Metrics>) -> Self {
        let queues = Arc::new(Mutex::new(LruCache::new(CAPACITY)));
        Self { dialler: Arc::new(dialler), health, metrics, queues, notices: broadcast::Sender::new(MAX_NOTICES) }
    }

    /// A queue's arguments, as read at `since` or later. Only a reading that the broker refused may be older, and
    /// it never shows a dead-letter exchange.
    pub async fn arguments(
        &self,
        connection: &mut Connection,
        login: &Login,
        queue: &[u8],
        since: Instant,
    ) -> Result<Arc<Arguments>, Error> {
        let earlier = self.known(login, queue, |known| known.arguments.clone());
        let now = Instant::now();
        if let Some((arguments, at)) = &earlier {
            let was_refused = !arguments.is_complete() && !arguments.has_dead_letter_exchange();
            if *at >= since || was_refused && now < *at + REFUSAL_PAUSE {
                return Ok(arguments.clone());
            }
        }
        let arguments = Arc::new(connection.arguments(queue, earlier.as_ref().map(|(it, _)| &**it)).await?);
        self.known(login, queue, |known| known.arguments = Some((arguments.clone(), now)));
        Ok(arguments)
    }

    /// The queue has turned out to be another than the one that was read.
    pub(super) fn forget_arguments(&self, login: &Login, queue: &[u8]) {
        self.known(login, queue, |known| known.arguments = None);
    }

    pub(super) fn dead_letter_queue(&self, login: &Login, name: &[u8]) -> DeadLetterQueue {
        self.known(login, name, |known| known.as_dead_letter_queue)
    }

    pub(super) fn remember(&self, login: &Login, name: &[u8], queue: DeadLetterQueue) {
        self.known(login, name, |known| known.as_dead_letter_queue = queue);
    }

    pub(super) fn overflow(&self, login: &Login, name: &[u8]) -> Arc<AsyncMutex<Overflow>> {
        self.known(login, name, |known| known.overflow.clone())
    }

    fn known<R>(&self, login: &Login, queue: &[u8], with: impl FnOnce(&mut Known) -> R) -> R {
        let key = [&login.vhost[..], login.user().unwrap_or_default(), queue].map(Box::from);
        let mut queues = self.queues.lock();
        let mut known = queues.remove(&key).unwrap_or_default();
        let result = with(&mut known);
        queues.insert(key, known);
        result
    }

    pub(super) fn announce(&self, notice: Notice) {
        // Sending fails only when nothing keeps queues alive.
        let _ = self.notices.send(Arc::new(notice));
    }

    pub(super) fn notices(&self) -> broadcast::Receiver<Arc<Notice>> {
        self.notices.subscribe()
    }

    /// The connection in `slot`, which is opened if there is none.
    pub(super) async fn connect<'a>(
        &self,
        slot: &'a mut Option<Connection>,
        login: &Login,
        name: &'static str,
        on_blocked: impl Fn(Error) + Send + Sync + 'static,
    ) -> Result<&'a mut Connection, Error> {
        match slot {
            Some(connection) => Ok(connection),
            None => Ok(slot.insert(self.open(login, name, on_blocked).await?)),
        }
    }

    pub(super) async fn open(
        &self,
        login: &Login,
        name: &'static str,
        on_blocked: impl Fn(Error) + Send + Sync + 'static,
    ) -> Result<Connection, Error> {
        let options = Options { name, blocked_timeout: BLOCKED_TIMEOUT, on_blocked: Box::new(on_blocked) };
        Connection::open(&self.dialler, login, options).await
    }
}

pub(super) async fn disconnect(slot: &mut Option<Connection>) {
    if let Some(connection) = slot.take() {
        // No reported outcome depends on the close.
        let _ = connection.close().await;
    }
}
