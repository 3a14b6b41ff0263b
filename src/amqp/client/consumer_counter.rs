//! The task that asks the broker how many consumers and messages a queue has. It has a connection of its
//! own, since asking about a queue that is gone would close the client's channel.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::time::{sleep, timeout};

use crate::amqp::broker::{Connection, Depth, Error, Login, Options};
use crate::amqp::parking::Services;
use crate::amqp::relay::{ConsumerCount, Purpose, QueueConsumers};
use crate::net::until;

const CLOSE_TIMEOUT: Duration = Duration::from_secs(4);
/// How long the broker is given to apply the client's latest consumes, cancels and settlements.
const SETTLING_TIME: Duration = Duration::from_millis(250);
/// The connection is closed after this long without work.
const IDLE: Duration = Duration::from_secs(5);
const RECONNECT_PAUSE: Duration = Duration::from_secs(1);
const BATCH: usize = 256;

type Question = (ConsumerCount, Arc<Login>);
type Answer = (ConsumerCount, QueueConsumers);

/// The channels need no bound: there are at most two questions for each of the client's consumers.
pub(super) struct ConsumerCounter {
    questions: UnboundedSender<Question>,
    answers: UnboundedReceiver<Answer>,
}

impl ConsumerCounter {
    /// The task ends when this is dropped.
    pub fn spawn(services: Services) -> Self {
        let ((questions, to_ask), (answered, answers)) = (unbounded_channel(), unbounded_channel());
        tokio::spawn(run(services, to_ask, answered));
        Self { questions, answers }
    }

    pub fn ask(&self, count: ConsumerCount, login: Arc<Login>) {
        // If the task is gone, the relay stops waiting in time.
        let _ = self.questions.send((count, login));
    }

    /// The count is 0 for a queue that cannot be asked about.
    pub fn poll_answer(&mut self, cx: &mut Context<'_>) -> Poll<Option<Answer>> {
        self.answers.poll_recv(cx)
    }
}

async fn run(services: Services, mut questions: UnboundedReceiver<Question>, answered: UnboundedSender<Answer>) {
    let mut slot: Option<Connection> = None;
    loop {
        let mut batch = Vec::new();
        let received =
            until(slot.as_ref().map(|_| Instant::now() + IDLE), questions.recv_many(&mut batch, BATCH)).await;
        let mut answers = vec![QueueConsumers::default(); batch.len()];
        let is_useful = !batch.is_empty()
            && matches!(
                timeout(ConsumerCount::TIMEOUT, ask(&services, &mut slot, &batch, &mut answers)).await,
                Ok(Ok(()))
            );
        for ((count, _), found) in batch.into_iter().zip(answers) {
            // Sending fails only when the client has gone.
            let _ = answered.send((count, found));
        }
        if let Some(connection) = slot.take_if(|_| !is_useful) {
            let _ = timeout(CLOSE_TIMEOUT, connection.close()).await;
        }
        if received == Some(0) {
            return;
        }
    }
}

async fn ask(
    services: &Services,
    slot: &mut Option<Connection>,
    batch: &[Question],
    answers: &mut [QueueConsumers],
) -> Result<(), Error> {
    let (Some((_, login)), began) = (batch.last(), Instant::now()) else { return Ok(()) };
    let connection = match slot {
        Some(connection) => connection,
        None => slot.insert(connect(services, login).await?),
    };
    // Otherwise a window may have been opened, closed or emptied a moment ago.
    let mut is_settled = true;
    for (count, _) in batch.iter().filter(|(count, _)| count.purpose == Purpose::HandOff) {
        is_settled &= !count.is_repeat
            && count.windows <= 1
            && connection.depth(&count.queue).await?.consumers as usize <= count.windows;
    }
    if !is_settled {
        sleep(SETTLING_TIME).await;
    }
    for ((count, _), answer) in batch.iter().zip(answers) {
        let includes_cancelled = count.has_cancelled
            && services.arguments(connection, login, &count.queue, began).await?.may_count_deliveries();
        let Depth { ready, consumers } = connection.depth(&count.queue).await?;
        *answer = QueueConsumers { count: consumers as usize, includes_cancelled, ready };
    }
    Ok(())
}

/// Tries until a broker answers. Nothing could be parked sooner.
async fn connect(services: &Services, login: &Arc<Login>) -> Result<Connection, Error> {
    loop {
        let options = Options {
            name: "riprap consumer count",
            blocked_timeout: ConsumerCount::TIMEOUT,
            on_blocked: Box::new(drop),
        };
        match Connection::open(&services.dialler, login, options).await {
            Err(Error::Unreachable(_)) => sleep(RECONNECT_PAUSE).await,
            outcome => return outcome,
        }
    }
}
