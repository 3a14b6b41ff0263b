//! The task that gives one consumer's messages back to their queues. A quorum queue counts every requeue toward its
//! delivery limit, so there a copy is published to the tail instead.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};
use tokio::time::sleep;

use super::parker::IDLE;
use super::services::disconnect;
use super::{Job, Outcome, Services, format};
use crate::amqp::broker::{BATCH, Confirm, Connection, Error};
use crate::amqp::wire::text;
use crate::health::EventKind;
use crate::net::until;

/// A batch that takes longer is requeued. This is within the time for which a close waits.
const TIMEOUT: Duration = Duration::from_secs(4);

/// The jobs of a batch that have no outcome yet.
struct Pending<'a, T> {
    ids: Mutex<Vec<Option<T>>>,
    outcomes: &'a UnboundedSender<(T, Outcome)>,
}

impl<T: Copy> Pending<'_, T> {
    fn has(&self, index: usize) -> bool {
        self.ids.lock().get(index).is_some_and(Option::is_some)
    }

    fn answer(&self, index: usize, outcome: Outcome) {
        if let Some(id) = self.ids.lock().get_mut(index).and_then(Option::take) {
            // Sending fails only when the owner has gone.
            let _ = self.outcomes.send((id, outcome));
        }
    }

    /// Returns how many there were.
    fn requeue_rest(&self) -> usize {
        let rest = Vec::from_iter((0..BATCH).filter(|&index| self.has(index)));
        rest.iter().for_each(|&index| self.answer(index, Outcome::Requeue));
        rest.len()
    }
}

pub(super) async fn run<T: Copy>(
    services: Services,
    mut jobs: UnboundedReceiver<Job<T>>,
    outcomes: UnboundedSender<(T, Outcome)>,
) {
    let (mut connection, blocked) = (None, Arc::new(Notify::new()));
    loop {
        let mut batch = Vec::new();
        match until(connection.as_ref().map(|_| Instant::now() + IDLE), jobs.recv_many(&mut batch, BATCH)).await {
            Some(0) => return disconnect(&mut connection).await,
            Some(_) => {}
            None => {
                disconnect(&mut connection).await;
                continue;
            }
        }
        let pending = Pending { ids: Mutex::new(batch.iter().map(|job| Some(job.id)).collect()), outcomes: &outcomes };
        let give_up = |why: &str| {
            if let (count @ 1.., Some(job)) = (pending.requeue_rest(), batch.first()) {
                let message =
                    format!("could not copy {count} messages, so a requeue may count toward a delivery limit: {why}");
                services.health.raise(EventKind::Error, &text(&job.policy.queue), message);
            }
        };
        let result = {
            let is_blocked = blocked.notified();
            let mut work = pin!(republish(&services, &mut connection, &blocked, &batch, &pending));
            let finished = tokio::select! {
                result = &mut work => Ok(result),
                () = is_blocked => Err("the broker is blocking publishers"),
                () = sleep(TIMEOUT) => Err("the broker did not confirm their copies in time"),
            };
            match finished {
                Ok(result) => result,
                // The broker would not notice the close of a blocked connection, so keep it rather than add more.
                Err(why) => loop {
                    give_up(why);
                    tokio::select! {
                        result = &mut work => break result,
                        job = jobs.recv() => match job {
                            Some(job) => drop(outcomes.send((job.id, Outcome::Requeue))),
                            None => return,
                        },
                    }
                },
            }
        };
        match result {
            Ok(()) => give_up("the broker would not store their copies"),
            Err(error) => {
                give_up(&format!("publishing failed: {error}"));
                if !error.is_channel_error() {
                    disconnect(&mut connection).await;
                }
            }
        }
    }
}

/// Answers each job whose message needs no copy, or whose copy is confirmed.
async fn republish<T: Copy>(
    services: &Services,
    slot: &mut Option<Connection>,
    blocked: &Arc<Notify>,
    batch: &[Job<T>],
    pending: &Pending<'_, T>,
) -> Result<(), Error> {
    let Some(newest) = batch.last() else { return Ok(()) };
    let blocked = blocked.clone();
    let connection = services.connect(slot, &newest.login, "riprap requeue", move |_| blocked.notify_waiters()).await?;
    let mut copies = Vec::new();
    for (index, job) in batch.iter().enumerate() {
        let queue = services.arguments(connection, &job.login, &job.policy.queue, job.received).await?;
        if job.message.upgrade().is_some_and(|message| job.task.needs_copy(&message, queue.delivery_limits())) {
            copies.push((index, job, queue.message_ttl()));
        } else {
            pending.answer(index, Outcome::Requeue);
        }
    }
    if copies.is_empty() {
        return Ok(());
    }
    // A copy that waited out an alarm would arrive after its original was requeued.
    connection.check_publishing().await?;
    let mut sent = Vec::new();
    for (index, job, ttl) in copies {
        if let Some(message) = job.message.upgrade().filter(|_| pending.has(index))
            && let Ok(header) =
                format::returned(&message, &job.policy.queue, job.login.user(), job.received.elapsed(), ttl)
            && connection.publish(&job.policy.queue, &header, message.body()).await.is_ok()
        {
            sent.push(index);
        }
    }
    let confirms = connection.confirms().await?;
    for (&index, _) in sent.iter().zip(&confirms).filter(|&(_, &confirm)| confirm == Confirm::Acked) {
        pending.answer(index, Outcome::Republished);
    }
    if confirms.contains(&Confirm::Nacked) {
        connection.renew_publisher().await?;
    }
    Ok(())
}
