//! The task that owns a pool's listening connection. It opens one when a client first listens, and moves commands and
//! notifications between it and the pool's [`Hub`](crate::postgres::notifications::Hub).

mod connecting;
mod link;
mod listening;

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use connecting::Connecting;
use link::Link;
use listening::Listening;

use super::Pool;
use crate::net::Timer;
use crate::postgres::cluster::DialError;
use crate::postgres::notifications::Feed;
use crate::postgres::session::CloseReason;
use crate::postgres::signal::{Fault, Signal};
use crate::postgres::wire::Notice;

/// How often the task looks for a reload, a failover and waits that have timed out.
const TICK: Duration = Duration::from_millis(50);
/// How long the connection outlasts its last listener, in case another comes. `DROP DATABASE` waits 5 s for it.
const LINGER: Duration = Duration::from_millis(500);
/// The bounds on `connect_timeout` as the time that the server has to answer. Listeners need one even if it is off.
const MIN_ANSWER_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_ANSWER_TIMEOUT: Duration = Duration::from_secs(60);

/// Starts the task for the pool's hub, unless it is running. It ends when no client listens any more.
pub fn serve_listeners(pool: &Arc<Pool>) {
    if let Some(feed) = pool.session_config.notifications.feed() {
        tokio::spawn(run(CurrentPool(pool.clone()), feed));
    }
}

async fn run(mut pool: CurrentPool, mut feed: Feed) {
    feed.set_waker(poll_fn(|cx| Poll::Ready(cx.waker().clone())).await);
    loop {
        if let Some(mut link) = Connecting::run(&mut pool, &feed).await {
            let end = match link.set_up(pool.answer_timeout()).await {
                Some(Ok(())) => serve(&mut pool, &feed, &mut link).await,
                Some(Err(DialError::Refused(error))) if !error.ends_session() => {
                    feed.refuse(Instant::now(), |_| Some(error.clone().into()));
                    End::unusable("the listening connection could not be set up")
                }
                Some(Err(DialError::Refused(error))) => End::lost(Some(error)),
                Some(Err(_)) => End::lost(None),
                None => End::silent(),
            };
            tracing::debug!(pool = %pool.0.key, reason = end.why, "closed the listening connection");
            // The monitor is told first, so that a client that reconnects at once gets no stale connection.
            link.close(&pool.0, end.reason);
            feed.disconnected(&end.why);
            // Otherwise a server that drops each new connection would keep clients waiting for ever.
            pool.refuse_overdue(&feed, &Signal::unavailable().because(&end.why).into(), Instant::now());
        }
        let Some(still_used) = feed.close_if_unused() else { return };
        feed = still_used;
    }
}

async fn serve(pool: &mut CurrentPool, feed: &Feed, link: &mut Link) -> End {
    let (mut listening, mut ticks, mut unused_since) = (Listening::new(Instant::now()), Ticks::default(), None);
    poll_fn(|cx| {
        let now = Instant::now();
        if ticks.poll(cx, now)
            && let Err(unfit) = pool.refresh()
        {
            return Poll::Ready(End::unusable(unfit.why()));
        }
        let monitor = &pool.0.pools.cluster.monitor;
        if Some(link.opened()) < monitor.stale_before() {
            return Poll::Ready(End::unusable("the server that it listened to may no longer be the one in use"));
        }
        unused_since = (!feed.is_used()).then(|| unused_since.unwrap_or(now));
        // A pause, and so a shutdown, closes every connection that no client needs.
        if unused_since.is_some_and(|since| since + LINGER <= now || pool.0.availability().is_paused()) {
            return Poll::Ready(End::unusable("no client listens"));
        }
        link.join_pool(&pool.0, now);
        listening.poll(cx, link.stream(), feed, pool.answer_timeout(), now)
    })
    .await
}

/// Why a listening connection is closed.
struct End {
    reason: CloseReason,
    /// For the clients.
    why: String,
}

impl End {
    fn unusable(why: &str) -> Self {
        Self { reason: CloseReason::Unusable, why: why.into() }
    }

    fn lost(last_error: Option<Notice>) -> Self {
        let cause = last_error.as_ref().map(|error| format!(": {error}")).unwrap_or_default();
        Self { reason: CloseReason::Lost(last_error), why: format!("the listening connection was lost{cause}") }
    }

    fn silent() -> Self {
        Self { reason: CloseReason::Silent, why: "the listening connection stopped answering".into() }
    }
}

/// The pool, followed through reloads.
struct CurrentPool(Arc<Pool>);

/// Why a reload has left the pool unable to listen.
enum Unfit {
    Moved,
    TooSmall,
}

impl CurrentPool {
    fn refresh(&mut self) -> Result<(), Unfit> {
        self.0 = self.0.pools.successor(&self.0).ok_or(Unfit::Moved)?;
        if self.0.limits().connections > 1 { Ok(()) } else { Err(Unfit::TooSmall) }
    }

    fn answer_timeout(&self) -> Duration {
        self.0.route.connect_timeout.get().unwrap_or(Duration::MAX).clamp(MIN_ANSWER_TIMEOUT, MAX_ANSWER_TIMEOUT)
    }

    /// Fails the `LISTEN`s that have waited for as long as a request may.
    fn refuse_overdue(&self, feed: &Feed, fault: &Fault, now: Instant) {
        let (route, availability) = (&self.0.route, self.0.availability());
        let deadline = |since| availability.deadline(since, route.connect_timeout.get(), route.outage_timeout.get());
        feed.refuse(now, |since| deadline(since).is_some_and(|deadline| deadline <= now).then(|| fault.clone()));
    }
}

impl Unfit {
    fn why(&self) -> &'static str {
        match self {
            Self::Moved => "a reload has moved the pool to another database or other servers",
            Self::TooSmall => "a reload has left the pool no connection to spare for listening",
        }
    }

    fn fault(&self) -> Fault {
        let signal = match self {
            Self::Moved => Signal::unavailable(),
            Self::TooSmall => Signal::pin_limit(),
        };
        signal.because(self.why()).into()
    }
}

/// Wakes the task every [`TICK`].
#[derive(Default)]
struct Ticks {
    timer: Timer,
    next: Option<Instant>,
}

impl Ticks {
    /// Whether a tick is due. The first is due at once.
    fn poll(&mut self, cx: &mut Context<'_>, now: Instant) -> bool {
        let is_due = self.next.is_none_or(|next| next <= now);
        if is_due {
            self.next = Some(now + TICK);
        }
        if self.timer.poll(cx, self.next) {
            cx.waker().wake_by_ref();
        }
        is_due
    }
}
