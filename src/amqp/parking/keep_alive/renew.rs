//! Declares one account's queues passively, again and again. An alarm blocks only connections that have published, so
//! this one is replaced on the rare occasion that it has.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::age::Age;
use super::causes::Causes;
use super::hold::{Target, Targets};
use super::registry::{Account, Entry, INTERVAL, Key, NO_CONSUMER_PAUSE, Purpose, Registry};
use super::watch::Watch;
use crate::amqp::broker::{BATCH_BYTES, Connection, Error, Login, QueueType};
use crate::amqp::parking::rotation::{Reader, RotationError};
use crate::amqp::parking::services::disconnect;
use crate::amqp::parking::{Lock, Record, Services};
use crate::amqp::wire::{code, text};
use crate::health::EventKind;

/// The least time for each queue in a round, which limits the rate of requests when there are many queues.
const PACE: Duration = Duration::from_millis(5);
/// The connection is closed after this long without work.
const IDLE: Duration = NO_CONSUMER_PAUSE.saturating_add(Duration::from_secs(2));
/// How many of an account's queues `replay_when_healthy` works on at once. Each has a connection.
const MAX_PASSES: usize = 4;
/// How many of a classic queue's oldest messages are read for their causes.
const MAX_READ: u32 = 500;
const MAX_RETRY_PAUSE: Duration = Duration::from_secs(2);
/// A refused login may stay refused, and each one writes to the broker's log.
const REFUSED_PAUSE: Duration = Duration::from_secs(30);

#[derive(PartialEq)]
enum Published {
    No,
    Maybe,
}

pub struct Renewer {
    services: Services,
    registry: Arc<Mutex<Registry>>,
    account: Account,
    targets: watch::Sender<Targets>,
    /// For the passes of `replay_when_healthy`.
    tasks: TaskTracker,
    stop: CancellationToken,
    passes: Arc<Semaphore>,
}

impl Renewer {
    pub fn new(
        services: Services,
        registry: Arc<Mutex<Registry>>,
        account: Account,
        targets: watch::Sender<Targets>,
        tasks: TaskTracker,
        stop: CancellationToken,
    ) -> Self {
        Self { services, registry, account, targets, tasks, stop, passes: Arc::new(Semaphore::new(MAX_PASSES)) }
    }

    /// Ends when the account has no queue left, or riprap stops.
    pub async fn run(self) {
        let mut connection = None;
        self.stop.run_until_cancelled(self.renew(&mut connection)).await;
        drop(self.targets);
        disconnect(&mut connection).await;
    }

    async fn renew(&self, connection: &mut Option<Connection>) {
        let (mut last_work, mut pause) = (Instant::now(), INTERVAL);
        loop {
            sleep(pause).await;
            let now = Instant::now();
            let Some((login, due)) = self.due(now) else { break };
            if !due.is_empty() {
                last_work = now;
            } else if now > last_work + IDLE {
                disconnect(connection).await;
            }
            pause = match self.visit_all(connection, &login, &due).await {
                Ok(()) => INTERVAL.max(PACE * due.len() as u32),
                Err(error) => {
                    tracing::debug!(%error, "cannot keep queues alive");
                    disconnect(connection).await;
                    if matches!(error, Error::Refused { code: code::ACCESS_REFUSED | code::NOT_ALLOWED, .. }) {
                        due.iter().for_each(|key| self.with(key, Entry::login_refused).unwrap_or_default());
                        REFUSED_PAUSE
                    } else {
                        (pause * 2).min(MAX_RETRY_PAUSE)
                    }
                }
            };
            if !self.publish_targets() {
                break;
            }
        }
    }

    fn due(&self, now: Instant) -> Option<(Arc<Login>, Vec<Key>)> {
        let mut registry = self.registry.lock();
        let queues = registry.prune(&self.account, now)?;
        let due = queues.entries.iter().filter(|(_, entry)| entry.is_due(now));
        Some((queues.login.clone(), due.map(|(key, _)| key.clone()).collect()))
    }

    /// Tells the holder and the poller which quorum queues need them. Returns whether the account still has queues.
    fn publish_targets(&self) -> bool {
        let mut registry = self.registry.lock();
        let now = Instant::now();
        let Some(queues) = registry.prune(&self.account, now) else { return false };
        let (mut held, mut empty) = (HashMap::new(), Vec::new());
        for (key, entry) in queues.entries.iter().filter(|(_, entry)| entry.is_wanted() && entry.may_expire(now)) {
            let arguments = entry.arguments().filter(|it| it.queue_type() == Some(QueueType::Quorum));
            let Some((arguments, depth)) = arguments.cloned().zip(entry.depth()) else { continue };
            if !entry.is_idle() {
                let age = entry.watch().map(|watch| watch.age().clone());
                held.insert(key.clone(), Target { depth, arguments, guards: entry.guards(), age });
            } else if !arguments.is_single_active() {
                empty.push(key.0.clone());
            }
        }
        self.targets.send_replace(Targets { login: queues.login.clone(), queues: held, empty: empty.into() });
        true
    }

    fn with<R>(&self, key: &Key, change: impl FnOnce(&mut Entry) -> R) -> Option<R> {
        self.registry.lock().get(&self.account, key).map(change)
    }

    fn with_watch<R>(&self, key: &Key, change: impl FnOnce(&mut Watch) -> R) -> Option<R> {
        self.with(key, |entry| entry.watch_mut().map(change))?
    }

    async fn visit_all(&self, slot: &mut Option<Connection>, login: &Arc<Login>, due: &[Key]) -> Result<(), Error> {
        for key in due {
            let connection = self.services.connect(slot, login, "riprap keep-alive", drop).await?;
            self.visit(connection, login, key).await?;
            if self.read_age(connection, login, key).await? == Published::Maybe {
                disconnect(slot).await;
            }
            self.replay_if_healthy(login, key);
        }
        Ok(())
    }

    async fn visit(&self, connection: &mut Connection, login: &Login, key: &Key) -> Result<(), Error> {
        let (queue, purpose) = (&key.0, key.1);
        if let Some(source) = self.with(key, |entry| entry.source_to_count()).flatten() {
            let consumers = match connection.depth(&source).await {
                Err(error) if !error.is_channel_error() => return Err(error),
                depth => depth.ok().map(|depth| depth.consumers),
            };
            if self.with(key, |entry| entry.source_counted(consumers, Instant::now())) != Some(true) {
                return Ok(());
            }
        }
        let gone = match connection.depth(queue).await {
            Ok(depth) => match self.with(key, |entry| entry.found(depth, Instant::now())) {
                Some(true) => self.count_gone(connection, login, key).await?,
                _ => None,
            },
            Err(error) if error.is_no_queue() || error.is_forbidden() => {
                let had = self.with(key, |entry| entry.refused(Instant::now()));
                had.filter(|_| error.is_no_queue() && purpose == Purpose::DeadLetters)
            }
            // Its node is down, so it cannot expire now.
            Err(error) if error.is_channel_error() => {
                self.with(key, |entry| entry.unavailable(Instant::now())).map(|()| 0)
            }
            Err(error) => return Err(error),
        };
        if let Some(gone @ 1..) = gone {
            let name = text(queue);
            let message = format!(
                "{gone} parked messages have left {name}; unless somebody replayed or removed them, \
                 a policy's message-ttl, expires or max-length did"
            );
            self.services.health.raise(EventKind::ParkedMessagesGone, &name, message);
        }
        if self.with(key, |entry| entry.needs_arguments(Instant::now())) == Some(true) {
            let arguments = self.services.arguments(connection, login, queue, Instant::now()).await?;
            if arguments.queue_type().is_some() {
                self.with(key, |entry| entry.set_arguments(Some(arguments), Instant::now()));
            }
        }
        Ok(())
    }

    /// How many messages a dead-letter queue has lost, unless another reader may be holding them.
    async fn count_gone(&self, connection: &mut Connection, login: &Login, key: &Key) -> Result<Option<u32>, Error> {
        // Parking may need the lock.
        let overflow = self.services.overflow(login, &key.0);
        let Ok(_no_parking) = overflow.try_lock() else { return Ok(None) };
        let Some(lock) = Lock::try_read(connection, &key.0).await? else {
            return Ok(self.with_watch(key, |watch| watch.wait_longer(Instant::now())).map(|()| 0));
        };
        let depth = connection.depth(&key.0).await;
        lock.release(connection).await?;
        // After a refusal, the next visit finds out why.
        let is_short = depth.is_ok_and(|depth| self.with(key, |it| it.found(depth, Instant::now())) == Some(true));
        Ok(if is_short { self.with_watch(key, Watch::settle) } else { None })
    }

    /// Reads a classic queue's first messages, which return to their places. The holder reads a quorum queue.
    async fn read_age(&self, connection: &mut Connection, login: &Login, key: &Key) -> Result<Published, Error> {
        let age = self.with(key, |entry| {
            let is_classic = entry.arguments()?.queue_type() == Some(QueueType::Classic);
            (is_classic && !entry.is_idle() && entry.depth()?.consumers == 0)
                .then_some((entry.watch()?.age().clone(), entry.depth()?.ready))
        });
        let Some((age, length)) = age.flatten().filter(|(age, _)| age.lock().is_stale(Instant::now())) else {
            return Ok(Published::No);
        };
        // Parking compares lengths to notice a drop.
        let overflow = self.services.overflow(login, &key.0);
        let Ok(_no_parking) = overflow.try_lock() else { return Ok(Published::No) };
        let Some(lock) = Lock::try_read(connection, &key.0).await? else {
            age.lock().postpone(Instant::now());
            return Ok(Published::No);
        };
        let published = match read_oldest(connection, Reader::classic(&key.0, login), length, &age).await {
            Ok(true) => Published::No,
            Err(RotationError::Broker(error)) if error.is_channel_error() => {
                connection.reopen_deliveries().await?;
                age.lock().learn(None, None, Instant::now());
                Published::Maybe
            }
            Err(RotationError::Broker(error)) => return Err(error),
            Ok(false) | Err(_) => {
                self.services.forget_arguments(login, &key.0);
                self.with(key, |entry| entry.set_arguments(None, Instant::now()));
                Published::Maybe
            }
        };
        lock.release(connection).await.map(|()| published)
    }

    fn replay_if_healthy(&self, login: &Arc<Login>, key: &Key) {
        let pass = self.with(key, |entry| entry.watch()?.due_pass(login, entry.guards(), Instant::now())).flatten();
        if let Some(pass) = pass.filter(|pass| pass.may_replay(&self.services.health))
            && let Ok(permit) = self.passes.clone().try_acquire_owned()
        {
            let pass = pass.run(self.services.clone(), self.stop.clone());
            self.tasks.spawn(async move {
                pass.await;
                drop(permit);
            });
        }
    }
}

/// Only the first message is read if it is the one from before, and no cause is missing. Says whether the queue is
/// still classic.
async fn read_oldest(
    connection: &mut Connection,
    reader: Reader<'_>,
    length: u32,
    age: &Mutex<Age>,
) -> Result<bool, RotationError> {
    let mut taken = reader.take(connection, 1).await?;
    let reader = reader.checked(connection).await?;
    if reader.rotates() {
        return reader.put_back_in_order(connection, &taken).await.map(|()| false);
    }
    let oldest = taken.first().and_then(|(_, message)| Record::of(message).failed_at());
    let (known, counted) = {
        let age = age.lock();
        (age.oldest(), age.causes().messages())
    };
    let is_known = oldest == known && (length.min(MAX_READ)..=length).contains(&counted);
    if !is_known {
        taken.extend(reader.take_up_to(connection, MAX_READ as usize - 1, BATCH_BYTES).await?);
    }
    connection.requeue_all(reader.queue(), taken.len() as u32).await?;
    let causes = (!is_known).then(|| Causes::of(taken.iter().map(|(_, message)| message)));
    age.lock().learn(oldest, causes, Instant::now());
    Ok(true)
}
