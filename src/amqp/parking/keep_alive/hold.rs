//! Keeps quorum queues alive, which a passive declare does not.
//!
//! An empty queue is polled with `basic.get`. Any other lives only while one of its messages is unsettled, and giving
//! a message back would cost it a delivery. So riprap rotates the queue, and *holds* one original whose copy is
//! already in the queue. Readers miss nothing, and the hold ends with an ack. A lost connection leaves a duplicate.
//!
//! Where no copy can be made, a [consumer stands in](super::stand_in).

use std::collections::HashMap;
use std::convert::Infallible;
use std::future::pending;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::timeout;

use super::age::Age;
use super::alarm::Alarm;
use super::poll::poll;
use super::registry::{Key, Purpose};
use super::rotate::rotate;
use super::stand_in::StandIns;
use crate::amqp::broker::{Arguments, Connection, Depth, Error, Login};
use crate::amqp::parking::rotation::{MAX_ROTATION, Reader, RotationError};
use crate::amqp::parking::services::disconnect;
use crate::amqp::parking::{Lock, Services};
use crate::amqp::wire::text;
use crate::health::EventKind;

/// Well within the broker's default `consumer_timeout`.
const MAX_HOLD: Duration = Duration::from_secs(10 * 60);
/// How long a rotation waits for a message that is being parked.
const PARKING_WAIT: Duration = Duration::from_secs(3);
/// How long a queue that cannot be kept alive is left alone.
const FAILURE_PAUSE: Duration = Duration::from_secs(10 * 60);
/// How often the lock is tried while another reader has it.
const LOCKED_PAUSE: Duration = Duration::from_secs(1);
/// How long a queue is left alone after a refusal that a new leader may end.
const RETRY_PAUSE: Duration = Duration::from_secs(5);

#[derive(Clone, Default)]
pub struct Targets {
    pub login: Arc<Login>,
    pub queues: HashMap<Key, Target>,
    /// The dead-letter queues that need only a [poll](super::poll).
    pub empty: Arc<[Box<[u8]>]>,
}

#[derive(Clone)]
pub struct Target {
    pub depth: Depth,
    pub arguments: Arc<Arguments>,
    pub guards: Weak<()>,
    /// For a dead-letter queue.
    pub age: Option<Arc<Mutex<Age>>>,
}

#[derive(Clone, Copy)]
enum State {
    Held {
        tag: u64,
        until: Instant,
    },
    /// A stand-in, if there is one, stays until the queue is no longer than `retry_length`.
    Failed {
        until: Instant,
        retry_length: Option<u32>,
    },
}

impl State {
    /// Whether the queue needs nothing more now, or nothing more can be done for it.
    fn is_settled(self, depth: Depth, lacks_age: bool, now: Instant) -> bool {
        match self {
            // Another rotation reads the age.
            Self::Held { .. } if lacks_age && depth.consumers == 1 && depth.ready <= MAX_ROTATION => false,
            Self::Held { until, .. } => depth.consumers > 0 && depth.ready > 0 && now < until,
            Self::Failed { until, retry_length } => {
                now < until || depth.consumers > 0 && retry_length < Some(depth.ready)
            }
        }
    }
}

/// Another reader has a queue's lock.
#[derive(Clone, Copy)]
struct Locked {
    length: u32,
    /// Since when the queue has had that length.
    since: Instant,
    last_try: Instant,
}

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error(transparent)]
    Rotation(#[from] RotationError),
    #[error("a single-active quorum queue refuses basic.get")]
    SingleActive,
    #[error("the broker is blocking publishers")]
    Blocked,
    #[error("it is too long to rotate, and moving one message would break its order")]
    TooLong,
}

impl Failure {
    /// The length at which another try may succeed.
    fn retry_length(&self) -> Option<u32> {
        match self {
            Self::Blocked => Some(u32::MAX),
            Self::TooLong => Some(MAX_ROTATION),
            Self::Rotation(RotationError::Refused(_)) => Some(0),
            _ => None,
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Rotation(error.into())
    }
}

pub struct Holder {
    services: Services,
    connection: Option<Connection>,
    /// For empty queues, which must be kept alive while an alarm blocks the other connection.
    polling: Option<Connection>,
    /// The user has been seen to have write permission.
    may_publish: bool,
    states: HashMap<Key, State>,
    locked: HashMap<Key, Locked>,
    alarm: Arc<Alarm>,
    /// An alarm has begun while `connection` was at work.
    blocked: Arc<Notify>,
}

impl Holder {
    pub fn new(services: Services, alarm: Arc<Alarm>) -> Self {
        let (states, locked, blocked) = Default::default();
        Self { services, connection: None, polling: None, may_publish: false, states, locked, alarm, blocked }
    }

    /// Ends when the sender is dropped.
    pub async fn run(mut self, mut targets: watch::Receiver<Targets>) {
        let (services, alarm, blocked) = (self.services.clone(), self.alarm.clone(), self.blocked.clone());
        let mut stand_ins = StandIns::new(services.clone());
        while targets.changed().await.is_ok() {
            let Targets { login, queues, .. } = targets.borrow_and_update().clone();
            stand_ins.end(|key| !queues.contains_key(key)).await;
            self.release(&login, |key| !queues.contains_key(key)).await;
            for (key, target) in queues.iter().take_while(|_| targets.has_changed().is_ok()) {
                let is_blocked = blocked.notified();
                let meanwhile = async {
                    is_blocked.await;
                    // The notice may be from an alarm that has ended.
                    if !matches!(alarm.is_on(&services, &login).await, Ok(false)) {
                        stand_in_for_all(&mut stand_ins, targets.clone()).await;
                    }
                    pending::<Infallible>().await
                };
                let outcome = tokio::select! {
                    outcome = self.visit(&login, key, target) => outcome,
                    never = meanwhile => match never {},
                };
                if let Err(failure) = outcome {
                    self.failed(&login, key, target, failure, &mut stand_ins).await;
                } else if stand_ins.has(key) && !matches!(self.states.get(key), Some(State::Failed { .. })) {
                    stand_ins.put_back(&login, key).await;
                }
            }
            if queues.is_empty() && self.states.is_empty() {
                self.reset().await;
            }
        }
        stand_ins.end(|_| true).await;
        self.reset().await;
    }

    async fn release(&mut self, login: &Login, which: impl Fn(&Key) -> bool) {
        self.locked.retain(|key, _| !which(key));
        self.states.retain(|key, state| !which(key) || matches!(state, State::Held { .. }));
        // An ack would wait for an alarm to end, and so would every other queue.
        if !self.states.keys().any(&which) || matches!(self.alarm.is_on(&self.services, login).await, Ok(true)) {
            return;
        }
        let ended = Vec::from_iter(self.states.extract_if(|key, _| which(key)));
        if self.ack(ended).await.is_err() {
            self.reset().await;
        }
    }

    /// Acks what it can, since the close would requeue it.
    async fn reset(&mut self) {
        let held = Vec::from_iter(self.states.extract_if(|_, state| matches!(state, State::Held { .. })));
        // After a failure, the broker requeues them.
        let _ = self.ack(held).await;
        disconnect(&mut self.polling).await;
        disconnect(&mut self.connection).await;
    }

    async fn ack(&mut self, states: Vec<(Key, State)>) -> Result<(), Error> {
        for ((queue, _), state) in states {
            if let (State::Held { tag, .. }, Some(connection)) = (state, &mut self.connection) {
                Reader::quorum(&queue, &Login::default()).ack(connection, &[tag]).await?;
            }
        }
        Ok(())
    }

    async fn visit(&mut self, login: &Login, key: &Key, target: &Target) -> Result<(), Failure> {
        let now = Instant::now();
        let state = self.states.get(key).copied();
        let lacks_age = target.age.as_ref().is_some_and(|age| age.lock().is_unknown());
        let is_alive = |depth: Depth| state.map_or(depth.consumers > 0, |it| it.is_settled(depth, lacks_age, now));
        if is_alive(target.depth) || self.locked.get(key).is_some_and(|it| now < it.last_try + LOCKED_PAUSE) {
            return Ok(());
        } else if target.arguments.is_single_active() {
            return Err(Failure::SingleActive);
        }
        let (queue, purpose) = (&key.0, key.1);
        let reader = Reader::quorum(queue, login);
        let only_polls = target.depth == Depth::default() && state.is_none();
        // Even a poll may get a message, which must then be put back.
        if !only_polls || !self.may_publish {
            match self.alarm.is_on(&self.services, login).await {
                Ok(true) if !only_polls => return Err(Failure::Blocked),
                Ok(is_on) => self.may_publish |= !is_on,
                // The user may have no connection to spare.
                Err(RotationError::Broker(_)) => {
                    reader.check(connect(&self.services, &mut self.connection, login, &self.blocked).await?).await?
                }
                Err(error) => return Err(error.into()),
            }
        }
        // Any stand-in ends first, so that only one replica goes on to hold the queue.
        if let Some(State::Failed { .. }) = state {
            self.states.remove(key);
            return Ok(());
        }
        let has_resumed = || purpose != Purpose::DeadLetters && target.guards.strong_count() == 0;
        if has_resumed() {
            return Ok(());
        } else if only_polls {
            return Ok(poll(&self.services, &mut self.polling, login, reader.of_source()).await?);
        }
        let connection = connect(&self.services, &mut self.connection, login, &self.blocked).await?;
        let depth = connection.depth(queue).await?;
        if is_alive(depth) || has_resumed() {
            return Ok(());
        }
        // Parking waits, or its copies would get ahead of older ones.
        let overflow = self.services.overflow(login, queue);
        let _no_parking = timeout(PARKING_WAIT, overflow.lock()).await;
        let mut lock = None;
        if purpose == Purpose::DeadLetters {
            lock = Lock::try_read(connection, queue).await?;
            let earlier = self.locked.remove(key).filter(|it| it.length == depth.ready);
            let since = earlier.map_or(now, |it| it.since);
            // The other reader keeps the queue alive, unless it has stalled.
            if lock.is_none() && now < since + MAX_HOLD {
                self.locked.insert(key.clone(), Locked { length: depth.ready, since, last_try: now });
                if let Some(State::Held { tag, .. }) =
                    state.filter(|it| matches!(it, State::Held { until, .. } if *until <= now))
                {
                    self.states.remove(key);
                    reader.ack(connection, &[tag]).await?;
                }
                return Ok(());
            }
        }
        let outcome = self.hold(login, key, target, depth).await;
        match (lock, &mut self.connection) {
            // After a broker's error, the connection is closed.
            (Some(lock), Some(connection)) if !matches!(outcome, Err(Failure::Rotation(RotationError::Broker(_)))) => {
                outcome.and(lock.release(connection).await.map_err(Into::into))
            }
            _ => outcome,
        }
    }

    /// Ends any hold, and starts the next.
    async fn hold(&mut self, login: &Login, key: &Key, target: &Target, depth: Depth) -> Result<(), Failure> {
        let (queue, purpose, now) = (&key.0, key.1, Instant::now());
        let connection = connect(&self.services, &mut self.connection, login, &self.blocked).await?;
        let reader = Reader::quorum(queue, login);
        let reader = if purpose == Purpose::DeadLetters { reader } else { reader.of_source() };
        if let Some(State::Held { tag, .. }) = self.states.remove(key) {
            reader.ack(connection, &[tag]).await?;
        }
        let count = match purpose {
            Purpose::Source { keeps_order: false } => 1,
            _ if depth.ready <= MAX_ROTATION => MAX_ROTATION,
            _ if connection.allows_consumer_without_credit() => return Err(Failure::TooLong),
            Purpose::Source { .. } if !target.arguments.has("x-expires") => return Err(Failure::TooLong),
            _ => 1,
        };
        if let Some((tag, oldest, causes)) = rotate(connection, reader, queue, count).await? {
            self.states.insert(key.clone(), State::Held { tag, until: now + MAX_HOLD });
            // A queue that is rotated only in part no longer has its oldest message first.
            target.age.iter().filter(|_| count > 1).for_each(|age| age.lock().learn(oldest, Some(causes.clone()), now));
        }
        Ok(())
    }

    async fn failed(
        &mut self,
        login: &Login,
        key: &Key,
        target: &Target,
        mut failure: Failure,
        stand_ins: &mut StandIns,
    ) {
        let (earlier, retry_length) = (self.states.get(key).copied(), failure.retry_length());
        let failed_for = |pause| State::Failed { until: Instant::now() + pause, retry_length };
        match &failure {
            Failure::Rotation(RotationError::Broker(error)) => {
                self.reset().await;
                if !error.is_forbidden() {
                    if matches!(error, Error::Refused { .. }) {
                        self.states.insert(key.clone(), failed_for(RETRY_PAUSE));
                    }
                    return tracing::debug!(%error, "cannot keep a quorum queue alive");
                }
            }
            // The hold goes on, unless the broker has ended it.
            Failure::Blocked if matches!(earlier, Some(State::Held { .. })) && target.depth.consumers > 0 => return,
            _ => {}
        }
        let mut may_pass = matches!(failure, Failure::Blocked);
        if target.depth.consumers == 0 || !stand_ins.has(key) {
            self.release(login, |it| it == key).await;
            if let Err(error) = stand_ins.start(login, key, &target.arguments, retry_length.is_some()).await {
                may_pass |= !error.is_forbidden();
                failure = error.into();
            }
        }
        // The broker may take a moment to count a stand-in.
        let pause = if stand_ins.has(key) || may_pass { RETRY_PAUSE } else { FAILURE_PAUSE };
        self.states.insert(key.clone(), failed_for(pause));
        if stand_ins.has(key) || may_pass && matches!(earlier, Some(State::Failed { .. })) {
            return;
        }
        let name = text(&key.0);
        if target.arguments.has("x-expires") {
            self.services.health.raise(EventKind::Error, &name, format!("cannot keep {name} from expiring: {failure}"));
        } else {
            tracing::warn!(queue = %name, why = %failure, "if a policy makes this queue expire, riprap cannot prevent it");
        }
    }
}

async fn connect<'a>(
    services: &Services,
    slot: &'a mut Option<Connection>,
    login: &Login,
    blocked: &Arc<Notify>,
) -> Result<&'a mut Connection, Error> {
    let blocked = blocked.clone();
    services.connect(slot, login, "riprap keep-alive", move |_| blocked.notify_waiters()).await
}

/// Keeps the other queues alive while an alarm blocks the holder in the middle of its work.
async fn stand_in_for_all(stand_ins: &mut StandIns, mut targets: watch::Receiver<Targets>) {
    let mut tried = HashMap::<Key, Instant>::new();
    while targets.changed().await.is_ok() {
        let (Targets { login, queues, .. }, now) = (targets.borrow_and_update().clone(), Instant::now());
        stand_ins.end(|key| !queues.contains_key(key)).await;
        tried.retain(|_, at| now < *at + RETRY_PAUSE);
        for (key, target) in queues.iter().filter(|(_, target)| target.depth.consumers == 0) {
            if !tried.contains_key(key) {
                tried.insert(key.clone(), now);
                if let Err(error) = stand_ins.start(&login, key, &target.arguments, true).await {
                    tracing::debug!(%error, "cannot keep a quorum queue alive");
                }
            }
        }
    }
}
