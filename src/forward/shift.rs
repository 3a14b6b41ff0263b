//! Forwarding for the life of one broker connection.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use fastrand::Rng;
use tokio::task::JoinSet;

use super::Forwarder;
use super::docket::{Docket, Key, Order, Verdict};
use crate::amqp::Message;
use crate::amqp::broker::{Error, Subscription};
use crate::amqp::parking::{Job, Outcome, Parker, format};
use crate::amqp::wire::Header;
use crate::net::until;

/// How often a paused forwarder looks whether its token has changed.
const RECHECK: Duration = Duration::from_millis(250);

pub(super) struct Shift<'a> {
    forwarder: &'a Forwarder,
    subscription: Subscription,
    docket: Docket,
    posts: JoinSet<(u64, Verdict)>,
    parker: Parker<u64>,
}

impl<'a> Shift<'a> {
    pub fn new(forwarder: &'a Forwarder, subscription: Subscription) -> Self {
        let docket = Docket::new(forwarder.policy.clone(), forwarder.concurrency, Rng::new());
        Self { forwarder, subscription, docket, posts: JoinSet::new(), parker: Parker::spawn(forwarder.site.clone()) }
    }

    /// Ends well if the messages had to go back at `max_hold`.
    pub async fn work(mut self) -> Result<(), Error> {
        let outcome = self.forward().await;
        // The broker will deliver these again, and a key's messages go one at a time.
        while self.posts.join_next().await.is_some() {}
        outcome?;
        self.subscription.close().await
    }

    async fn forward(&mut self) -> Result<(), Error> {
        let forwarder = self.forwarder;
        let mut changes = forwarder.site.health.changes();
        loop {
            let (is_paused, now) = (forwarder.is_paused(), Instant::now());
            while let Some(order) = self.docket.next_order(is_paused, now) {
                self.carry_out(order);
            }
            if self.docket.is_spent() {
                return Ok(());
            }
            if is_paused {
                self.subscription.pause();
            } else if self.docket.held()
                <= forwarder.policy.retries.max_waiting * usize::from(!forwarder.policy.ordered)
            {
                // Each new consumer has a prefetch of its own, so a flapping dependency would pile messages up.
                self.subscription.resume();
            }
            let deadline = self.docket.deadline().into_iter().chain(is_paused.then(|| now + RECHECK)).min();
            tokio::select! {
                delivery = self.subscription.next() => {
                    let (tag, message) = delivery?;
                    let key = forwarder.order_by.as_deref().and_then(|name| key(&message, name));
                    self.docket.delivered(tag, message, key, Instant::now());
                }
                Some(Ok((tag, verdict))) = self.posts.join_next() => {
                    if let Some(tier) = self.docket.posted(tag, verdict, Instant::now()) {
                        forwarder.site.meters.retried(tier);
                    }
                }
                (tag, outcome) = poll_fn(|cx| self.parker.poll_outcome(cx).map_or(Poll::Pending, Poll::Ready)) => {
                    if outcome == Outcome::Parked {
                        self.docket.parked(tag, Instant::now());
                    }
                }
                _ = until(deadline, changes.changed()) => {}
            }
        }
    }

    fn carry_out(&mut self, order: Order) {
        match order {
            Order::Ack(tag) => self.subscription.ack(tag),
            Order::Post(post) => {
                let poster = self.forwarder.poster.clone();
                self.forwarder.site.meters.deliveries.increment(1);
                self.posts.spawn(async move { (post.tag, poster.post(post).await) });
            }
            Order::Park(post, cause) => self.parker.park(Job {
                ticket: post.tag,
                message: Arc::downgrade(&post.message),
                verdict: format::Verdict { cause, deliveries: post.attempts.deliveries() },
                policy: post.policy,
                login: self.forwarder.login.clone(),
            }),
        }
    }
}

/// What `order_by` names in a message. One that lacks it is in no order.
fn key(message: &Message, name: &str) -> Key {
    if name == "routing_key" {
        return Some(format::first_origin(message.origin(), message.header()).routing_key.into());
    }
    let value = Header::parse(message.header()).ok()?.headers().get(name)?;
    // Libraries give the same number different widths.
    Some(value.as_integer().map_or_else(|| value.bytes().into(), |number| number.to_string().as_bytes().into()))
}
