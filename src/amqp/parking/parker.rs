//! Hands one consumer's jobs to the tasks that do them. Each task has its own connection, so that a resource alarm
//! or a refused declare does not affect the consumer's.

use std::task::{Context, Poll};
use std::time::{Duration, SystemTime};

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::{Job, Outcome, Services, Task, park, republish};

/// How long parking may delay a close, or run past `max_hold`.
pub const PARKING_GRACE: Duration = Duration::from_secs(5);
/// A task's connection is closed after this long without work.
pub(super) const IDLE: Duration = Duration::from_secs(10);

/// The channels need no bound: there is at most one job for each message that the owner holds.
pub struct Parker<T> {
    to_park: UnboundedSender<(Job<T>, SystemTime)>,
    /// These have a task of their own, since parking waits out an alarm and they must not.
    to_return: UnboundedSender<Job<T>>,
    outcomes: UnboundedReceiver<(T, Outcome)>,
}

impl<T: Copy + Send + Sync + 'static> Parker<T> {
    /// The tasks end when this is dropped.
    pub fn spawn(services: Services) -> Self {
        let (sender, outcomes) = unbounded_channel();
        let (to_park, jobs) = unbounded_channel();
        tokio::spawn(park::Worker::new(services.clone(), sender.clone()).run(jobs));
        let (to_return, jobs) = unbounded_channel();
        tokio::spawn(republish::run(services, jobs, sender));
        Self { to_park, to_return, outcomes }
    }

    pub fn park(&self, job: Job<T>) {
        // If a task is gone, the message is requeued at `max_hold`.
        match job.task {
            Task::Park { .. } => drop(self.to_park.send((job, SystemTime::now()))),
            Task::Return { .. } | Task::ReturnAfterCrash { .. } => drop(self.to_return.send(job)),
        }
    }

    pub fn poll_outcome(&mut self, cx: &mut Context<'_>) -> Poll<Option<(T, Outcome)>> {
        self.outcomes.poll_recv(cx)
    }
}
