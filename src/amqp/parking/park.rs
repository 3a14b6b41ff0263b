//! The task that parks one consumer's messages, or leaves them to their queue's own dead-letter exchange.

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use fastrand::Rng;
use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};
use tokio::time::sleep;

use super::dead_letter_queue::Prepared;
use super::format;
use super::parker::{IDLE, PARKING_GRACE};
use super::reporter::{Failure, Reporter};
use super::rotation::{Reader, RotationError};
use super::services::{Notice, disconnect};
use super::{Job, Outcome, Services, Task};
use crate::amqp::broker::{Arguments, BATCH, BATCH_BYTES, Confirm, Connection, Depth, Error, Login, QueueType};
use crate::amqp::message::Message;
use crate::amqp::retry::Cause;
use crate::amqp::wire::{MAX_NAME, text};
use crate::health::{EventKind, Problem, ProblemGuard};
use crate::net::until;
use crate::resilience::Backoff;

const BACKOFF: Backoff =
    Backoff { first: Duration::from_millis(250), max: Duration::from_secs(5), multiplier: 2.0, jitter: 0.2 };

/// The jobs for one dead-letter queue. Each queue backs off separately.
struct Backlog<T> {
    jobs: VecDeque<(Job<T>, SystemTime)>,
    due: Instant,
    failures: u32,
    /// The last attempt succeeded. Otherwise messages go singly, to isolate the one that fails.
    may_batch: bool,
    /// Held from a failed attempt until one succeeds.
    problem: Option<ProblemGuard>,
}

pub(super) struct Worker<T> {
    services: Services,
    /// Closed when the owner has gone.
    owner: UnboundedSender<(T, Outcome)>,
    reporter: Reporter<T>,
    backlogs: BTreeMap<Vec<u8>, Backlog<T>>,
    connection: Option<Connection>,
    /// Held while an alarm holds up an attempt.
    blocked: Arc<Mutex<Option<ProblemGuard>>>,
}

impl<T: Copy> Worker<T> {
    pub fn new(services: Services, outcomes: UnboundedSender<(T, Outcome)>) -> Self {
        Self {
            reporter: Reporter::new(services.clone(), outcomes.clone()),
            services,
            owner: outcomes,
            backlogs: BTreeMap::new(),
            connection: None,
            blocked: Arc::default(),
        }
    }

    pub async fn run(mut self, mut jobs: UnboundedReceiver<(Job<T>, SystemTime)>) {
        let owner = self.owner.clone();
        loop {
            while let Ok(job) = jobs.try_recv() {
                self.enqueue(job);
            }
            let next = self.backlogs.iter().min_by_key(|(_, it)| it.due).map(|(name, it)| (it.due, name.clone()));
            let now = Instant::now();
            match next {
                Some((due, name)) if due <= now => {
                    // The task may have the only copy of a message that the queue has dropped, so it outlives its owner.
                    let abandoned = owner.closed().then(|()| sleep(PARKING_GRACE));
                    tokio::select! {
                        () = self.serve(name) => {}
                        () = abandoned => break,
                    }
                }
                _ => {
                    let idle = self.connection.as_ref().map(|_| now + IDLE);
                    match until(next.as_ref().map(|(due, _)| *due).or(idle), jobs.recv()).await {
                        Some(Some(job)) => self.enqueue(job),
                        Some(None) => break,
                        None if next.is_none() => disconnect(&mut self.connection).await,
                        None => {}
                    }
                }
            }
        }
        disconnect(&mut self.connection).await;
    }

    fn enqueue(&mut self, job: (Job<T>, SystemTime)) {
        let empty =
            || Backlog { jobs: VecDeque::new(), due: Instant::now(), failures: 0, may_batch: false, problem: None };
        let backlog = self.backlogs.entry(job.0.policy.dead_letter_queue()).or_insert_with(empty);
        // Its consumer need not wait for the next attempt to learn that parking is failing.
        if backlog.failures > 0 {
            self.reporter.send(&job.0, Outcome::Delayed);
        }
        backlog.jobs.push_back(job);
    }

    async fn serve(&mut self, name: Vec<u8>) {
        let Some(mut backlog) = self.backlogs.remove(&name) else {
            return;
        };
        backlog.jobs.retain(|(job, _)| job.message.strong_count() > 0);
        self.rule_out_outage(&mut backlog).await;
        let Some((newest, _)) = backlog.jobs.back() else { return };
        let (login, policy) = (newest.login.clone(), newest.policy.clone());
        let outcome = self.store(&name, &mut backlog, &login).await;
        backlog.may_batch = outcome.is_ok();
        *self.blocked.lock() = None;
        if let Err(failure) = outcome {
            backlog.problem = Some(self.reporter.failed(&failure, &text(&name), &policy, &login));
            backlog.jobs.iter().for_each(|(job, _)| self.reporter.send(job, Outcome::Delayed));
            // One message that cannot be parked must not hold up the others.
            backlog.jobs.rotate_left(backlog.jobs.len().min(1));
            disconnect(&mut self.connection).await;
            backlog.due = Instant::now() + BACKOFF.pause(backlog.failures, &mut Rng::new());
            backlog.failures = backlog.failures.saturating_add(1);
        } else {
            (backlog.due, backlog.failures, backlog.problem) = (Instant::now(), 0, None);
        }
        self.backlogs.insert(name, backlog);
    }

    /// A breaker opens only after several failed probes, by when a whole queue could be parked.
    async fn rule_out_outage(&mut self, backlog: &mut Backlog<T>) {
        let is_doubtful = |job: &Job<T>| matches!(job.task, Task::Park { may_be_outage: true, .. });
        let Some((job, _)) = backlog.jobs.iter().find(|(job, _)| is_doubtful(job)) else { return };
        let is_outage = self.services.health.finds_outage(&job.policy.depends_on).await;
        backlog.jobs.retain_mut(|(job, _)| {
            let Task::Park { may_be_outage, .. } = &mut job.task else { return true };
            let is_skipped = mem::take(may_be_outage) && is_outage;
            if is_skipped {
                self.reporter.send(job, Outcome::DependencyDown);
            }
            !is_skipped
        });
    }

    /// Parks a batch from the front of the backlog, and removes the finished jobs.
    async fn store(&mut self, name: &[u8], backlog: &mut Backlog<T>, login: &Arc<Login>) -> Result<(), Failure> {
        let Some(source) = backlog.jobs.front().map(|(job, _)| job.policy.queue.clone()) else { return Ok(()) };
        let (reporter, services) = (&self.reporter, &self.services);
        let (health, blocked) = (services.health.clone(), self.blocked.clone());
        let on_blocked = move |why| {
            let message = format!("parking must wait: {why}");
            *blocked.lock() = Some(health.problems.begin(Problem::PublisherBlocked, &message, Instant::now()));
            health.events.raise(EventKind::Error, "amqp", message);
        };
        let connection = services.connect(&mut self.connection, login, "riprap parking", on_blocked).await?;

        // An older reading could show a dead-letter exchange that the queue has since lost.
        let received = backlog.jobs.iter().map(|(job, _)| job.received).max().unwrap_or_else(Instant::now);
        let arguments = services.arguments(connection, login, &source, received).await?;
        backlog.jobs.retain(|(job, _)| {
            let is_left = job.policy.queue == source && outcome(job, &arguments) == Outcome::DeadLetter;
            if is_left {
                reporter.send(job, Outcome::DeadLetter);
            }
            !is_left
        });
        if backlog.jobs.is_empty() {
            return Ok(());
        } else if name.len() > MAX_NAME {
            return Err(Failure::NameTooLong);
        }

        let mut queue = services.dead_letter_queue(login, name);
        let prepared = queue.prepare(services, connection, login, name, &arguments).await;
        services.remember(login, name, queue);
        let batch = Batch { services, reporter, login, name, source: &source, arguments: &arguments, queue: prepared? };
        batch.store(connection, backlog).await
    }
}

/// One attempt to add to a dead-letter queue.
struct Batch<'a, T> {
    services: &'a Services,
    reporter: &'a Reporter<T>,
    login: &'a Arc<Login>,
    name: &'a [u8],
    source: &'a [u8],
    /// The source's.
    arguments: &'a Arguments,
    queue: Prepared,
}

impl<T: Copy> Batch<'_, T> {
    async fn store(&self, connection: &mut Connection, backlog: &mut Backlog<T>) -> Result<(), Failure> {
        let queue = self.queue;
        // Publishing does not stop a queue from expiring, and this one may be about to.
        if queue.is_empty_quorum {
            match Reader::quorum(self.name, self.login).poll(connection).await {
                Err(RotationError::Broker(error)) if error.is_forbidden() => connection.reopen_deliveries().await?,
                Err(RotationError::Broker(error)) => return Err(error.into()),
                Ok(_) | Err(_) => {}
            }
        }
        let most = if backlog.may_batch { BATCH } else { 1 };
        if !queue.may_drop_head {
            return self.publish(connection, backlog, most).await.map(drop);
        }
        let overflow = self.services.overflow(self.login, self.name);
        let mut overflow = overflow.lock().await;
        let Depth { ready: before, consumers } = connection.depth(self.name).await?;
        // The keep-alive task counts as a quorum queue's consumer. A real one makes the length meaningless.
        if consumers > (queue.copyable != Some(QueueType::Classic)).into() {
            return self.publish(connection, backlog, most).await.map(drop);
        } else if overflow.is_full(before) {
            return Err(Failure::WouldDisplace);
        }
        let head = match queue.copyable {
            Some(QueueType::Classic) => {
                overflow.copy_head(connection, Reader::classic(self.name, self.login), before).await?
            }
            Some(QueueType::Quorum) => {
                overflow.copy_head(connection, Reader::quorum(self.name, self.login), before).await?
            }
            _ => None,
        };
        if self.publish(connection, backlog, 1).await? > 0
            && overflow.has_dropped(connection, self.name, before).await?
        {
            let is_saved = match head {
                Some(head) => self.replay(connection, &head).await.is_ok_and(|confirms| confirms == [Confirm::Acked]),
                None => false,
            };
            self.reporter.displaced(&text(self.name), before, is_saved);
        }
        Ok(())
    }

    /// Returns how many were parked.
    async fn publish(
        &self,
        connection: &mut Connection,
        backlog: &mut Backlog<T>,
        most: usize,
    ) -> Result<usize, Failure> {
        let Self { reporter, login, name, arguments, queue, .. } = *self;
        let confirms = send(connection, name, backlog.jobs.iter().take(most)).await?;
        let (mut each, mut notice) = (confirms.iter(), None);
        backlog.jobs.retain(|(job, _)| {
            let is_parked = each.next() == Some(&Confirm::Acked);
            if is_parked {
                reporter.parked(job, &text(name), outcome(job, arguments) != Outcome::Parked { rejects: false });
                let (login, policy) = (login.clone(), job.policy.clone());
                let notice = notice.get_or_insert(Notice {
                    login,
                    policy,
                    count: 0,
                    causes: Default::default(),
                    has_patient: false,
                    is_new: queue.is_new,
                });
                notice.count += 1;
                job.task.reason().inspect(|reason| notice.causes.add_parked(reason));
                notice.has_patient |= job.task.reason().is_some_and(|reason| reason.cause == Cause::Patient);
            }
            !is_parked
        });
        if let Some(notice) = notice {
            self.services.announce(notice);
        }
        confirms.iter().all(|&confirm| confirm == Confirm::Acked).then_some(confirms.len()).ok_or(Failure::NotStored)
    }

    async fn replay(&self, connection: &mut Connection, message: &Message) -> Result<Vec<Confirm>, Error> {
        connection.publish(self.source, &format::replayed(message, self.source)?, message.body()).await?;
        connection.confirms().await
    }
}

/// Where a message goes that has failed for good, given its queue's arguments.
fn outcome<T>(job: &Job<T>, queue: &Arguments) -> Outcome {
    let has_lost_its_key = || job.message.upgrade().is_some_and(|it| format::has_lost_its_key(&it, &job.policy.queue));
    let requeue = matches!(job.task, Task::Park { requeue: true, .. });
    // On a direct connection, endless requeues reach the dead-letter exchange only through a delivery limit.
    let is_dead_letter = !requeue || queue.delivery_limit().is_some();
    match (queue.has_dead_letter_exchange(), is_dead_letter) {
        (true, true) if queue.dead_letters_by_key() && has_lost_its_key() => Outcome::Parked { rejects: true },
        (true, true) => Outcome::DeadLetter,
        (true, false) => Outcome::Parked { rejects: false },
        // One policy may set both the limit and the exchange.
        (false, _) => Outcome::Parked { rejects: is_dead_letter || queue.may_count_deliveries() },
    }
}

/// Publishes the first of `jobs`, and returns their confirms in order.
async fn send<'a, T: 'a>(
    connection: &mut Connection,
    name: &[u8],
    jobs: impl Iterator<Item = &'a (Job<T>, SystemTime)>,
) -> Result<Vec<Confirm>, Error> {
    let mut bytes = 0;
    for (index, (job, at)) in jobs.enumerate() {
        let (Some(message), Some(reason)) = (job.message.upgrade().filter(|_| bytes < BATCH_BYTES), job.task.reason())
        else {
            break;
        };
        bytes += message.body().len();
        let sent = match format::parked(&message, &job.policy.queue, reason, *at) {
            Ok(header) => connection.publish(name, &header, message.body()).await,
            Err(malformed) => Err(malformed.into()),
        };
        match sent {
            Ok(()) => {}
            Err(error) if index == 0 => return Err(error),
            // It is reported when it comes first in a batch.
            Err(_) => break,
        }
    }
    connection.confirms().await
}
