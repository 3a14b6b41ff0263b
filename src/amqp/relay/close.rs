//! Closes a connection. Each side closes separately, and the broker requeues unsettled messages.

use std::time::{Duration, Instant};

use super::channel::Channel;
use super::{Relay, Shutdown};
use crate::amqp::wire::{Frame, Malformed, Method, OwnedMethod, code};

const CLOSE_OK_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a shutdown waits for outstanding replies and confirms.
const REPLY_GRACE: Duration = Duration::from_secs(1);
const SHUTDOWN: &str = "CONNECTION_FORCED - riprap is shutting down; connect again";
const KILLED: &str = "CONNECTION_FORCED - an operator closed the connection in riprap";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ClientState {
    Open,
    /// riprap is shutting down, and the client has no work in progress.
    Idle {
        until: Instant,
    },
    /// riprap has sent a close. Frames that crossed it still go to the broker.
    ShutdownSent {
        until: Instant,
    },
    /// The client has sent a close, and awaits `close-ok`.
    Closing,
    /// The client was sent the broker's close.
    CloseForwarded {
        until: Instant,
    },
    Gone,
}

impl ClientState {
    #[inline]
    pub fn may_send(self) -> bool {
        matches!(self, Self::Open | Self::Idle { .. } | Self::ShutdownSent { .. })
    }

    #[inline]
    pub fn may_receive(self) -> bool {
        matches!(self, Self::Open | Self::Idle { .. } | Self::Closing)
    }

    pub fn deadline(self) -> Option<Instant> {
        match self {
            Self::Idle { until } | Self::ShutdownSent { until } | Self::CloseForwarded { until } => Some(until),
            Self::Open | Self::Closing | Self::Gone => None,
        }
    }
}

pub(super) enum BrokerState {
    Open,
    /// This close is sent once parking has finished.
    Draining(OwnedMethod),
    /// The upstream connection is closing or closed.
    Closing,
}

impl Relay {
    /// If false, the client's socket can be flushed and closed.
    pub fn has_client(&self) -> bool {
        self.client != ClientState::Gone
    }

    pub fn is_over(&self) -> bool {
        !self.has_client() && self.cx.upstream.is_over()
    }

    pub fn client_left(&mut self, now: Instant) {
        self.cx.now = now;
        self.cx.to_client.clear();
        if self.client == ClientState::Open && !self.cx.is_stopping() {
            self.channels.client_crashed(&self.cx);
        }
        self.drop_client();
        self.advance();
    }

    /// Handles the client's `connection.close` or `close-ok`.
    pub(super) fn client_closes(&mut self, method: Method<'_>) {
        match (self.client, method) {
            (ClientState::Open | ClientState::Idle { .. }, Method::Close { .. }) => {
                self.client = ClientState::Closing;
                self.drain(method);
            }
            (ClientState::ShutdownSent { .. } | ClientState::CloseForwarded { .. }, _) => match method {
                Method::CloseOk => self.drop_client(),
                _ => Method::CloseOk.write(0, &mut self.cx.to_client),
            },
            _ => {}
        }
    }

    /// Closes a client that broke the protocol.
    pub(super) fn reject_client(&mut self, malformed: Malformed) {
        tracing::info!(address = %self.cx.info.address, %malformed, "an AMQP client broke the protocol");
        let (code, text) = malformed.reply();
        Method::close(code, &text).write(0, &mut self.cx.to_client);
        self.drop_client();
    }

    pub(super) fn broker_closes(&mut self, close: Frame<'_>) {
        self.forget_broker();
        if self.client.may_receive() {
            self.cx.to_client.push_frame(close);
            if self.client == ClientState::Closing {
                // The two closes have crossed, and each needs its reply.
                Method::CloseOk.write(0, &mut self.cx.to_client);
            }
            self.client = ClientState::CloseForwarded { until: self.cx.now + CLOSE_OK_TIMEOUT };
        } else if let ClientState::ShutdownSent { until } = self.client {
            self.client = ClientState::CloseForwarded { until };
        }
    }

    pub(super) fn broker_closed(&mut self) {
        self.forget_broker();
        if self.client == ClientState::Closing {
            Method::CloseOk.write(0, &mut self.cx.to_client);
        }
        self.client = ClientState::Gone;
    }

    fn forget_broker(&mut self) {
        self.broker = BrokerState::Closing;
        self.channels.clear();
    }

    fn drop_client(&mut self) {
        self.client = ClientState::Gone;
        self.drain(Method::close(code::SUCCESS, "the client left"));
    }

    fn drain(&mut self, close: Method<'_>) {
        if let BrokerState::Open = self.broker {
            self.broker = BrokerState::Draining(close.into());
            self.channels.update_all(|channel| channel.drain(None, &mut self.cx));
        }
    }

    #[inline]
    pub(super) fn advance_close(&mut self) {
        match self.client {
            ClientState::Open | ClientState::Idle { .. } if self.cx.is_stopping() => self.advance_shutdown(),
            client if client.deadline().is_some_and(|until| until <= self.cx.now) => self.drop_client(),
            _ => {}
        }
        if let BrokerState::Draining(close) = &self.broker
            && !self.channels.iter().any(Channel::is_draining)
        {
            self.cx.upstream.close(close.clone());
            self.broker = BrokerState::Closing;
        }
    }

    fn advance_shutdown(&mut self) {
        let (now, upstream) = (self.cx.now, &self.cx.upstream);
        let has_work = upstream.is_in_transaction() || self.channels.iter().any(Channel::is_busy);
        let until = self.client.deadline().unwrap_or(now + REPLY_GRACE);
        self.client = match self.cx.shutdown() {
            Shutdown::Graceful if has_work => ClientState::Open,
            Shutdown::Graceful if now < until && !upstream.is_idle() => ClientState::Idle { until },
            _ => {
                let why = if self.cx.is_killed { KILLED } else { SHUTDOWN };
                Method::close(code::CONNECTION_FORCED, why).write(0, &mut self.cx.to_client);
                ClientState::ShutdownSent { until: now + CLOSE_OK_TIMEOUT }
            }
        };
    }
}
