//! The task that owns a client's socket and, while it has one, its server's. It moves bytes and
//! carries out actions for the session, and decides nothing.

mod news;

use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use super::Shared;
use super::roster::{Cancel, Seat};
use crate::net::{Alarm, Buffer, Stream};
use crate::postgres::pool::{Grants, Lease, Link, Pool, Rest};
use crate::postgres::session::{Action, Session, Want};
use crate::postgres::signal::Fault;

pub(super) struct Driver {
    session: Session,
    stream: Stream,
    /// Ahead of the link, so that it is dropped first.
    rest: Option<Rest>,
    link: Option<Box<Link>>,
    /// When the client began to wait for its server connection, or got it.
    since: Instant,
    alarm: Alarm,
    quiet: Quiet,
    grants: Grants,
    /// An answer from the pool is on its way. No more is asked until it has come.
    awaits_grant: bool,
    /// The cancel that is on its way to the server.
    cancelling: Option<Pin<Box<dyn Future<Output = bool> + Send>>>,
    /// The request that it serves.
    cancel: Option<Cancel>,
    is_pinned: bool,
    /// That of the regime which it last read.
    edition: u32,
    /// Its pool has a successor.
    is_outdated: bool,
    address: IpAddr,
    seat: Seat,
    pool: Arc<Pool>,
    shared: Arc<Shared>,
}

/// The sockets that had nothing to read during this poll, and will wake the task when they do.
#[derive(Default)]
struct Quiet {
    client: bool,
    server: bool,
}

impl Driver {
    pub fn new(
        session: Session,
        stream: Stream,
        address: IpAddr,
        seat: Seat,
        pool: Arc<Pool>,
        grants: Grants,
        shared: Arc<Shared>,
    ) -> Box<Self> {
        Box::new(Self {
            session,
            stream,
            rest: None,
            link: None,
            since: Instant::now(),
            alarm: Alarm::default(),
            quiet: Quiet::default(),
            grants,
            awaits_grant: false,
            cancelling: None,
            cancel: None,
            is_pinned: false,
            edition: 0,
            is_outdated: false,
            address,
            seat,
            pool,
            shared,
        })
    }

    /// Takes what the client sent behind its login, without waiting for the answer.
    pub fn catch_up(&mut self, early: &[u8]) {
        let now = Instant::now();
        self.read_news(now);
        self.session.client_sent(early, now);
        self.act(now);
    }

    /// Ready when the session is over.
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let now = Instant::now();
        self.quiet = Quiet::default();
        self.read_news(now);
        loop {
            // The client is read before its mail, so that a cancel finds the statement that it follows.
            let mut moved = self.read_client(cx, now);
            moved |= self.read_mail(cx, now);
            moved |= self.read_server(cx, now);
            moved |= self.write(cx, now);
            if self.session.is_over() && !self.awaits_grant {
                return Poll::Ready(());
            }
            if moved || self.comply(now) {
                continue;
            }
            if !self.alarm.poll(cx, self.session.deadline()) {
                return Poll::Pending;
            }
            self.session.tick(Instant::now());
            self.act(now);
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
    }

    /// The socket and what is left to say on it.
    pub fn finish(mut self: Box<Self>) -> (Stream, Buffer) {
        (self.stream, std::mem::take(self.session.to_client()))
    }

    fn read_client(&mut self, cx: &mut Context<'_>, now: Instant) -> bool {
        if self.quiet.client || !self.session.wants_client_bytes() {
            return false;
        }
        match self.stream.poll_receive(cx, |bytes| self.session.client_sent(bytes, now)) {
            Poll::Pending => self.quiet.client = true,
            Poll::Ready(Ok(())) => {}
            Poll::Ready(Err(_)) => self.session.client_left(now),
        }
        self.act(now);
        !self.quiet.client
    }

    fn read_server(&mut self, cx: &mut Context<'_>, now: Instant) -> bool {
        let Some(link) = self.link.as_mut().filter(|_| !self.quiet.server && self.session.wants_server_bytes()) else {
            return false;
        };
        match link.stream.poll_receive(cx, |bytes| self.session.server_sent(bytes, now)) {
            Poll::Pending => self.quiet.server = true,
            Poll::Ready(Ok(())) => {}
            Poll::Ready(Err(_)) => self.session.server_left(now),
        }
        self.act(now);
        !self.quiet.server
    }

    fn read_mail(&mut self, cx: &mut Context<'_>, now: Instant) -> bool {
        let mut moved = false;
        if let Some(grant) = self.grants.take() {
            self.awaits_grant = false;
            self.granted(grant, now);
            moved = true;
        }
        if let Some(Poll::Ready(delivered)) = self.cancelling.as_mut().map(|cancel| cancel.as_mut().poll(cx)) {
            self.cancelling = None;
            self.session.cancel_ended(delivered, now);
            moved = true;
        } else if let Some(request) = self.seat.cancels.take() {
            self.cancel = Some(request);
            self.session.cancel(now);
            moved = true;
        }
        if moved {
            self.act(now);
            self.cancel = self.cancel.take().filter(|_| self.cancelling.is_some());
        }
        moved
    }

    fn write(&mut self, cx: &mut Context<'_>, now: Instant) -> bool {
        let mut moved = false;
        if let Some((link, pending)) = self.link.as_mut().zip(self.session.to_server()) {
            let before = pending.len();
            if let Poll::Ready(Err(_)) = link.stream.poll_send(cx, pending) {
                // Reading will find the loss too, after any last words.
                pending.clear();
            }
            if pending.len() < before {
                self.session.server_read(now);
                moved = true;
            }
        }
        let pending = self.session.to_client();
        let before = pending.len();
        let has_failed = matches!(self.stream.poll_send(cx, pending), Poll::Ready(Err(_)));
        if has_failed {
            pending.clear();
        }
        if pending.len() < before {
            self.session.client_read(now);
            moved = true;
        }
        if has_failed {
            self.session.client_left(now);
            self.act(now);
        }
        moved
    }

    fn granted(&mut self, grant: Result<Lease, Box<Fault>>, now: Instant) {
        match grant {
            Ok(lease) if !self.session.is_waiting() => self.pool.release(lease, now),
            Ok(Lease { link, backend }) => {
                self.pool.pools.meters.wait.record(now.saturating_duration_since(self.since));
                (self.link, self.since, self.quiet.server) = (Some(link), now, false);
                self.session.granted(backend, now);
            }
            Err(fault) => {
                self.pool.pools.meters.wait.record(now.saturating_duration_since(self.since));
                self.session.refused(*fault, now);
            }
        }
    }

    #[inline]
    fn act(&mut self, now: Instant) {
        while let Some(action) = self.session.next_action() {
            self.carry_out(action, now);
        }
    }

    fn carry_out(&mut self, action: Action, now: Instant) {
        match action {
            // The answer to a wait that was withdrawn too late serves this one.
            Action::Acquire(_) if self.awaits_grant => {}
            Action::Acquire(want) => self.acquire(want, now),
            Action::Withdraw => self.awaits_grant &= !self.pool.withdraw(&self.grants),
            Action::Release(backend) => {
                if let Some(link) = self.take_link(now) {
                    self.pool.release(Lease { link, backend }, now);
                }
            }
            Action::Close(closing) => {
                if let Some(link) = self.take_link(now) {
                    link.close(closing);
                }
            }
            Action::Cancel => self.cancelling = self.link.as_ref().map(|link| Box::pin(link.cancel()) as _),
            Action::Vacate(database) => self.shared.clusters.vacate(&database),
            Action::Signalled(reason) => self.shared.signalled(self.address, reason),
            Action::Pinned(pins) if pins.is_empty() => self.unpin(),
            Action::Pinned(pins) => {
                self.is_pinned = true;
                self.pool.pin(self.seat.key.pid, self.address, pins, now);
            }
        }
    }

    #[inline]
    fn acquire(&mut self, want: Want, now: Instant) {
        if self.is_outdated {
            self.join_new_pool();
        }
        self.since = want.since;
        match self.pool.acquire(want, &self.grants, now) {
            Some(lease) => self.granted(Ok(lease), now),
            None => self.awaits_grant = true,
        }
    }

    fn take_link(&mut self, now: Instant) -> Option<Box<Link>> {
        self.pool.pools.meters.transaction.record(now.saturating_duration_since(self.since));
        (self.cancelling, self.cancel, self.rest) = (None, None, None);
        self.unpin();
        self.link.take()
    }

    fn unpin(&mut self) {
        if std::mem::take(&mut self.is_pinned) {
            self.pool.unpin(self.seat.key.pid);
        }
    }
}
