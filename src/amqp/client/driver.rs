//! The task that does a [`Relay`]'s I/O: both sockets, reconnecting, parking and peer queries. It decides nothing.

use std::io::ErrorKind;
use std::mem;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio_stream::Stream as _;
use tokio_stream::wrappers::WatchStream;

use super::consumer_counter::ConsumerCounter;
use super::permits::Permit;
use super::reconnect::Reconnect;
use super::registry::Registration;
use super::{GatewayState, socket};
use crate::amqp::broker::{Error, FrameStream};
use crate::amqp::metrics::GaugeGuard;
use crate::amqp::parking::Parker;
use crate::amqp::relay::{Control, DeliveryId, PeerQuery, Relay};
use crate::amqp::wire::text;
use crate::health::clients::{Act, AmqpDetails, ClientInfo, Details, State, seconds};
use crate::net::{Stream, Timer};

pub(super) struct Driver {
    relay: Relay,
    client: Option<Stream>,
    broker: Option<Stream>,
    timer: Timer,
    control: WatchStream<Control>,
    health_changes: WatchStream<()>,
    reconnect: Arc<Reconnect>,
    dialling: Option<BoxFuture<'static, Result<FrameStream, Error>>>,
    /// One at a time. Messages that fail meanwhile share the next query.
    peer_query: Option<BoxFuture<'static, (PeerQuery, bool)>>,
    /// Started for the first consumer that seems to be broken.
    counter: Option<ConsumerCounter>,
    /// Started for the first message to park.
    parker: Option<Parker<DeliveryId>>,
    gateway: Arc<GatewayState>,
    permit: Permit,
    registration: Registration,
    _counted: GaugeGuard,
}

impl Driver {
    pub fn new(
        mut relay: Relay,
        client: FrameStream,
        broker: FrameStream,
        reconnect: Reconnect,
        gateway: Arc<GatewayState>,
        permit: Permit,
        registration: Registration,
    ) -> Box<Self> {
        let (client, from_client, to_client) = client.into_parts();
        relay.to_client().contiguous().append(to_client);
        let mut driver = Box::new(Self {
            relay,
            client: Some(client),
            broker: None,
            timer: Timer::default(),
            control: WatchStream::new(gateway.control.subscribe()),
            health_changes: WatchStream::from_changes(gateway.services.health.changes()),
            reconnect: Arc::new(reconnect),
            dialling: None,
            peer_query: None,
            counter: None,
            parker: None,
            permit,
            registration,
            _counted: GaugeGuard::new(&gateway.services.metrics.clients),
            gateway,
        });
        driver.attach_broker(broker, Instant::now());
        driver.relay.client_sent(&from_client, Instant::now());
        driver
    }

    /// The broker must have replied to everything sent so far.
    fn attach_broker(&mut self, broker: FrameStream, now: Instant) {
        let (broker, from_broker, _) = broker.into_parts();
        self.broker = Some(broker);
        self.relay.broker_sent(&from_broker, now);
    }

    /// Ready when both sides have ended.
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        while let Poll::Ready(Some(control)) = Pin::new(&mut self.control).poll_next(cx) {
            self.relay.apply(control, Instant::now());
        }
        while let Poll::Ready(Some(())) = Pin::new(&mut self.health_changes).poll_next(cx) {
            self.relay.health_changed(Instant::now());
        }
        for request in self.registration.requests.take().unwrap_or_default() {
            let now = Instant::now();
            if self.describe(now).and_then(|client| request.answer(client)) == Some(Act::Kill) {
                self.relay.kill(now);
            }
        }
        loop {
            let now = Instant::now();
            let mut moved = self.read_client(cx, now);
            moved |= self.write_broker(cx, now);
            moved |= self.read_broker(cx, now);
            moved |= self.query_peers(cx, now);
            moved |= self.count_consumers(cx, now);
            moved |= self.park(cx, now);
            moved |= self.update_permit(now);
            moved |= self.write_client(cx, now);
            self.close_sockets();
            if self.relay.is_over() {
                return Poll::Ready(());
            }
            moved |= self.dial(cx, now);
            if moved {
                continue;
            }
            if self.timer.poll(cx, self.relay.deadline()) {
                self.relay.tick(Instant::now());
                cx.waker().wake_by_ref();
            }
            return Poll::Pending;
        }
    }

    /// `None` once the client has left.
    #[cold]
    fn describe(&mut self, now: Instant) -> Option<ClientInfo> {
        let (is_tls, is_blocked) = (self.client.as_ref()?.is_tls(), self.relay.upstream().is_blocked_by_broker());
        let unsent = self.relay.to_client().len() + self.relay.to_broker().len();
        let (activity, info, Registration { id, address, since, .. }) =
            (self.relay.activity(), self.relay.info(), &self.registration);
        let details = Details::Amqp(AmqpDetails {
            vhost: text(&info.login.vhost).into(),
            connection_name: info.name.as_deref().map(Into::into),
            queues: activity.queues.iter().map(|queue| text(queue).into()).collect(),
            unsettled: activity.unsettled,
            waiting: activity.waiting,
        });
        Some(ClientInfo {
            state: match activity.unsettled {
                _ if self.broker.is_none() => State::Recovering,
                _ if is_blocked => State::Waiting,
                0 => State::Idle,
                _ => State::Active,
            },
            held_seconds: activity.held_since.map(|since| seconds(since, now)),
            memory_bytes: activity.bytes + unsent,
            ..ClientInfo::new(*id, *address, is_tls, info.login.user().unwrap_or_default(), *since, details)
        })
    }

    /// Reads once, or for as long as large frames keep coming, so that one write can carry several.
    fn read_client(&mut self, cx: &mut Context<'_>, now: Instant) -> bool {
        let (take, mut moved) = (|relay: &mut Relay, bytes: &[u8]| relay.client_sent(bytes, now), false);
        while (!moved || self.relay.next_client_read().is_for_large_frame())
            && let Some(client) = self.client.as_mut().filter(|_| self.relay.wants_client_bytes())
            && let Poll::Ready(read) = socket::poll_receive(client, cx, &mut self.relay, Relay::next_client_read, take)
        {
            moved = true;
            if read.is_err() {
                self.relay.client_left(now);
            }
        }
        moved
    }

    fn read_broker(&mut self, cx: &mut Context<'_>, now: Instant) -> bool {
        let (take, mut moved) = (|relay: &mut Relay, bytes: &[u8]| relay.broker_sent(bytes, now), false);
        while (!moved || self.relay.next_broker_read().is_for_large_frame())
            && let Some(broker) = self.broker.as_mut().filter(|_| self.relay.wants_broker_bytes())
            && let Poll::Ready(read) = socket::poll_receive(broker, cx, &mut self.relay, Relay::next_broker_read, take)
        {
            moved = true;
            if let Err(error) = read {
                let why =
                    if error.kind() == ErrorKind::UnexpectedEof { "it hung up".into() } else { error.to_string() };
                self.relay.broker_left(&why, now);
            }
        }
        moved
    }

    fn write_client(&mut self, cx: &mut Context<'_>, now: Instant) -> bool {
        let moved = socket::write(self.client.as_mut(), self.relay.to_client(), cx);
        if moved {
            self.relay.client_read(now);
        }
        moved
    }

    fn write_broker(&mut self, cx: &mut Context<'_>, now: Instant) -> bool {
        let moved = socket::write(self.broker.as_mut(), self.relay.to_broker(), cx);
        if moved {
            self.relay.broker_read(now);
        }
        moved
    }

    fn park(&mut self, cx: &mut Context<'_>, now: Instant) -> bool {
        while let Some(job) = self.relay.next_job() {
            self.parker.get_or_insert_with(|| Parker::spawn(self.gateway.services.clone())).park(job);
        }
        let mut moved = false;
        while let Some(Poll::Ready(Some((id, outcome)))) = self.parker.as_mut().map(|it| it.poll_outcome(cx)) {
            self.relay.parking_reported(id, outcome, now);
            moved = true;
        }
        moved
    }

    fn query_peers(&mut self, cx: &mut Context<'_>, now: Instant) -> bool {
        if self.peer_query.is_none()
            && let Some(query) = self.relay.take_peer_query()
        {
            let (health, address) = (self.gateway.services.health.clone(), self.relay.info().address);
            self.peer_query = Some(Box::pin(async move {
                let had_trouble = health.peers().postgres_failed_within(address, query.since.elapsed()).await;
                (query, had_trouble)
            }));
        }
        let reply = poll_once(&mut self.peer_query, cx);
        reply.map(|(query, had_trouble)| self.relay.peers_replied(query, had_trouble, now)).is_some()
    }

    fn count_consumers(&mut self, cx: &mut Context<'_>, now: Instant) -> bool {
        while let Some(count) = self.relay.next_consumer_count() {
            let counter = self.counter.get_or_insert_with(|| ConsumerCounter::spawn(self.gateway.services.clone()));
            counter.ask(count, self.relay.info().login.clone());
        }
        let Some(Poll::Ready(Some((count, found)))) = self.counter.as_mut().map(|it| it.poll_answer(cx)) else {
            return false;
        };
        self.relay.consumers_counted(&count, found, now);
        true
    }

    fn dial(&mut self, cx: &mut Context<'_>, now: Instant) -> bool {
        if self.relay.is_dialling() != self.dialling.is_some() {
            let (reconnect, info) = (self.reconnect.clone(), self.relay.info());
            let (gateway, login, address) = (self.gateway.clone(), info.login.clone(), info.address);
            self.dialling = self.relay.is_dialling().then(|| reconnect.dial(gateway, login, address).boxed());
        }
        match poll_once(&mut self.dialling, cx) {
            None => return false,
            Some(Err(error)) => self.relay.dialled(Err(error), now),
            Some(Ok(broker)) => {
                self.relay.dialled(Ok(()), now);
                self.attach_broker(broker, now);
            }
        }
        true
    }

    /// Only consumers can end a broker's alarm, so the connections that it has blocked make room for them.
    fn update_permit(&mut self, now: Instant) -> bool {
        let is_blocked = self.relay.upstream().is_blocked_by_broker();
        if self.permit.set_waiting(is_blocked || !self.relay.has_client()) || !is_blocked {
            return false;
        }
        self.relay.upstream().give_up("has too many connections that the broker has blocked");
        self.relay.tick(now);
        true
    }

    fn close_sockets(&mut self) {
        if let Some(client) = self.client.take_if(|_| !self.relay.has_client()) {
            tokio::spawn(client.close(mem::take(self.relay.to_client().contiguous())));
        }
        if let Some(broker) = self.broker.take_if(|_| !self.relay.has_socket()) {
            tokio::spawn(broker.close(mem::take(self.relay.to_broker().contiguous())));
        }
    }
}

/// Polls the future, if any, and clears it when it completes.
fn poll_once<T>(future: &mut Option<BoxFuture<'static, T>>, cx: &mut Context<'_>) -> Option<T> {
    let Poll::Ready(outcome) = future.as_mut()?.poll_unpin(cx) else {
        return None;
    };
    *future = None;
    Some(outcome)
}
