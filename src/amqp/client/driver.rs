//! The task that owns a client's socket and its broker's. It moves bytes and parking jobs for the
//! relay, and decides nothing.

use std::io::ErrorKind;
use std::mem;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Instant;

use tokio::sync::OwnedSemaphorePermit;
use tokio_stream::Stream as _;
use tokio_stream::wrappers::WatchStream;

use crate::amqp::broker::Conversation;
use crate::amqp::meters::Counted;
use crate::amqp::parking::{Parker, Site};
use crate::amqp::relay::{Relay, Ticket};
use crate::net::{Alarm, Buffer, Stream};

pub(super) struct Driver {
    relay: Relay,
    client: Option<Stream>,
    broker: Option<Stream>,
    alarm: Alarm,
    health_changes: WatchStream<()>,
    /// Started for the first message to park.
    parker: Option<Parker<Ticket>>,
    site: Site,
    _seat: (OwnedSemaphorePermit, Counted),
}

impl Driver {
    pub fn new(
        mut relay: Relay,
        client: Conversation,
        broker: Conversation,
        site: Site,
        seat: OwnedSemaphorePermit,
    ) -> Box<Self> {
        let (client, from_client, to_client) = client.into_parts();
        let (broker, from_broker, to_broker) = broker.into_parts();
        (*relay.to_client(), *relay.to_broker()) = (to_client, to_broker);
        relay.broker_sent(&from_broker, Instant::now());
        relay.client_sent(&from_client, Instant::now());
        Box::new(Self {
            relay,
            client: Some(client),
            broker: Some(broker),
            alarm: Alarm::default(),
            health_changes: WatchStream::from_changes(site.health.changes()),
            parker: None,
            _seat: (seat, Counted::new(&site.meters.clients)),
            site,
        })
    }

    /// Ready when both sides have ended.
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        while let Poll::Ready(Some(())) = Pin::new(&mut self.health_changes).poll_next(cx) {
            self.relay.health_changed(Instant::now());
        }
        loop {
            let now = Instant::now();
            let mut moved = self.read_client(cx, now);
            moved |= self.write_broker(cx, now);
            moved |= self.read_broker(cx, now);
            moved |= self.park(cx, now);
            moved |= self.write_client(cx, now);
            self.hang_up();
            if self.client.is_none() && self.broker.is_none() {
                return Poll::Ready(());
            }
            if moved {
                continue;
            }
            if self.alarm.poll(cx, self.relay.deadline()) {
                self.relay.tick(Instant::now());
                cx.waker().wake_by_ref();
            }
            return Poll::Pending;
        }
    }

    fn read_client(&mut self, cx: &mut Context<'_>, now: Instant) -> bool {
        let Some(client) = self.client.as_mut().filter(|_| self.relay.wants_client_bytes()) else {
            return false;
        };
        let read = client.poll_receive(cx, |bytes| self.relay.client_sent(bytes, now));
        if let Poll::Ready(Err(_)) = read {
            self.relay.client_left(now);
        }
        read.is_ready()
    }

    fn read_broker(&mut self, cx: &mut Context<'_>, now: Instant) -> bool {
        let Some(broker) = self.broker.as_mut().filter(|_| self.relay.wants_broker_bytes()) else {
            return false;
        };
        let read = broker.poll_receive(cx, |bytes| self.relay.broker_sent(bytes, now));
        match &read {
            Poll::Ready(Err(error)) if error.kind() == ErrorKind::UnexpectedEof => {
                self.relay.broker_left("it hung up", now);
            }
            Poll::Ready(Err(error)) => self.relay.broker_left(&error.to_string(), now),
            _ => {}
        }
        read.is_ready()
    }

    fn write_client(&mut self, cx: &mut Context<'_>, now: Instant) -> bool {
        let moved = write(self.client.as_mut(), self.relay.to_client(), cx);
        if moved {
            self.relay.client_read(now);
        }
        moved
    }

    fn write_broker(&mut self, cx: &mut Context<'_>, now: Instant) -> bool {
        let moved = write(self.broker.as_mut(), self.relay.to_broker(), cx);
        if moved {
            self.relay.broker_read(now);
        }
        moved
    }

    fn park(&mut self, cx: &mut Context<'_>, now: Instant) -> bool {
        while let Some(job) = self.relay.next_job() {
            (self.parker.get_or_insert_with(|| Parker::spawn(self.site.clone()))).park(job);
        }
        let mut moved = false;
        while let Some((ticket, outcome)) = self.parker.as_mut().and_then(|it| it.poll_outcome(cx)) {
            self.relay.parking_reported(ticket, outcome, now);
            moved = true;
        }
        moved
    }

    fn hang_up(&mut self) {
        if let Some(client) = self.client.take_if(|_| !self.relay.has_client()) {
            tokio::spawn(client.farewell(mem::take(self.relay.to_client())));
        }
        if let Some(broker) = self.broker.take_if(|_| !self.relay.has_broker()) {
            tokio::spawn(broker.farewell(mem::take(self.relay.to_broker())));
        }
    }
}

/// Says whether `pending` got shorter.
fn write(stream: Option<&mut Stream>, pending: &mut Buffer, cx: &mut Context<'_>) -> bool {
    let before = pending.len();
    if let Some(Poll::Ready(Err(_))) = stream.map(|stream| stream.poll_send(cx, pending)) {
        // Reading will find the loss too, after any last words, which may be acks.
        pending.clear();
    }
    pending.len() < before
}
