//! Gets the listening connection, and refuses the `LISTEN`s that wait too long for it.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use super::link::Link;
use super::{CurrentPool, Ticks};
use crate::postgres::cluster::{Connection, DialError, Wanted};
use crate::postgres::notifications::Feed;
use crate::postgres::pool::lease_request::LeaseRequest;
use crate::postgres::pool::scheduler::FULL_SERVER_BACKOFF;
use crate::postgres::pool::{Lease, Pool};
use crate::postgres::session::PinSlot;
use crate::postgres::signal::{Fault, Signal};

/// How long to wait for one of the pool's connections before dialling beyond its cap.
const WAIT_FOR_POOL: Duration = Duration::from_millis(100);

pub(super) struct Connecting {
    pin: PinSlot,
    request: LeaseRequest,
    /// The pool's latest refusal, which is the error for `LISTEN`s whose time is up.
    refusal: Option<Fault>,
    dial: Dial,
    ticks: Ticks,
}

/// A dial beyond the pool's cap. Clients may hold every connection in transactions that wait to listen.
enum Dial {
    NotNeeded,
    Due(Instant),
    Running(BoxFuture<'static, Result<Connection, DialError>>),
    /// The server denies the login, so only a connection that is open already will do.
    Denied,
}

enum Source {
    Pool(Lease),
    Dial(Box<Connection>),
}

impl Connecting {
    /// `None` once no client waits to listen.
    pub async fn run(pool: &mut CurrentPool, feed: &Feed) -> Option<Link> {
        let pin = poll_fn(|cx| Poll::Ready(pool.0.session_config.pins.claim(cx.waker()))).await;
        let request = LeaseRequest::new(pool.0.clone()).await;
        let mut this = Self { pin, request, refusal: None, dial: Dial::NotNeeded, ticks: Ticks::default() };
        Some(match poll_fn(|cx| this.poll(cx, pool, feed)).await? {
            Source::Pool(lease) => Link::pooled(lease, &pool.0, this.pin),
            Source::Dial(connection) => Link::beyond_cap(connection, this.request, this.pin),
        })
    }

    fn poll(&mut self, cx: &mut Context<'_>, pool: &mut CurrentPool, feed: &Feed) -> Poll<Option<Source>> {
        let now = Instant::now();
        let is_tick = self.ticks.poll(cx, now);
        if is_tick && let Err(unfit) = pool.refresh() {
            feed.refuse(now, |_| Some(unfit.fault()));
            return Poll::Ready(None);
        }
        if !feed.is_used() {
            return Poll::Ready(None);
        }
        let refusal = if self.pin.is_granted() {
            match self.request.poll(now) {
                Some(Ok(lease)) => return Poll::Ready(Some(Source::Pool(lease))),
                Some(Err(denial @ Fault::Plain(_))) => {
                    feed.refuse(now, |_| Some(denial.clone()));
                    return Poll::Ready(None);
                }
                Some(Err(refusal)) => self.refusal = Some(refusal),
                None => {}
            }
            if let Poll::Ready(connection) = self.dial.poll(cx, &pool.0, now) {
                return Poll::Ready(Some(Source::Dial(Box::new(connection))));
            }
            self.refusal.clone()
        } else {
            Some(Signal::pin_limit().into())
        };
        match refusal.filter(|_| is_tick) {
            Some(refusal) => pool.refuse_overdue(feed, &refusal, now),
            // This only notes when the new waits began.
            None if is_tick => feed.refuse(now, |_| None),
            None => {}
        }
        Poll::Pending
    }
}

impl Dial {
    /// The task's ticks wake it when a dial is due.
    fn poll(&mut self, cx: &mut Context<'_>, pool: &Arc<Pool>, now: Instant) -> Poll<Connection> {
        loop {
            *self = match self {
                Self::NotNeeded | Self::Due(_) if !may_be_deadlocked(pool) => {
                    *self = Self::NotNeeded;
                    return Poll::Pending;
                }
                Self::NotNeeded => Self::Due(now + WAIT_FOR_POOL),
                Self::Due(at) if *at <= now => Self::Running(dial(pool.clone()).boxed()),
                Self::Due(_) | Self::Denied => return Poll::Pending,
                Self::Running(dial) => match std::task::ready!(dial.poll_unpin(cx)) {
                    Ok(connection) => return Poll::Ready(connection),
                    Err(error) if error.is_transient() => Self::Due(now + FULL_SERVER_BACKOFF),
                    Err(_) => Self::Denied,
                },
            };
        }
    }
}

/// Whether some client has a connection that it may not release until its `LISTEN` has succeeded. During an outage the pool
/// probes the cluster, and once a pause is quiet no transaction is open.
fn may_be_deadlocked(pool: &Pool) -> bool {
    let (counts, _) = pool.pools.update(|scheduler, _| scheduler.pool_counts(pool.id));
    let availability = pool.availability();
    counts.active > 0
        && if availability.is_paused() {
            !pool.pools.are_quiet(Some(&pool.key.database))
        } else {
            !availability.breaker.is_down()
        }
}

async fn dial(pool: Arc<Pool>) -> Result<Connection, DialError> {
    pool.pools.cluster.connect_despite_pause(&pool.login(), Wanted::Any).await
}
