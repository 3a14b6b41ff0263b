//! How a connection ends. Each side ends by itself, and the broker requeues whatever is unsettled.

use std::time::{Duration, Instant};

use super::channel::Channel;
use super::{Course, Relay};
use crate::amqp::wire::{Frame, Malformed, Method, OwnedMethod, code};

/// How long a client gets to answer a close, before its socket is shut.
const CLIENT_PATIENCE: Duration = Duration::from_secs(1);
/// How long a shutdown waits for a moment at which the client is owed no answer or confirm.
const LULL_PATIENCE: Duration = Duration::from_secs(1);
const SHUTDOWN: &str = "CONNECTION_FORCED - riprap is shutting down; connect again";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ClientSide {
    Open,
    /// riprap is shutting down, and it has nothing in hand.
    Finished {
        until: Instant,
    },
    /// It has been told of the shutdown. What it sent before it heard still goes to the broker.
    Leaving {
        until: Instant,
    },
    /// It has sent a close, and waits for the answer.
    Closing,
    /// It has been sent the broker's close.
    Dismissed {
        until: Instant,
    },
    Gone,
}

impl ClientSide {
    #[inline]
    pub fn is_heard(self) -> bool {
        matches!(self, Self::Open | Self::Finished { .. } | Self::Leaving { .. })
    }

    #[inline]
    pub fn is_listening(self) -> bool {
        matches!(self, Self::Open | Self::Finished { .. } | Self::Closing)
    }

    pub fn deadline(self) -> Option<Instant> {
        match self {
            Self::Finished { until } | Self::Leaving { until } | Self::Dismissed { until } => Some(until),
            Self::Open | Self::Closing | Self::Gone => None,
        }
    }
}

pub(super) enum BrokerSide {
    Open,
    /// Parking is under way. Afterwards the link is given this close.
    Draining(OwnedMethod),
    /// The link has the close, or has ended.
    Closing,
}

impl Relay {
    /// When this is false, the socket can be closed after what is left for it.
    pub fn has_client(&self) -> bool {
        self.client != ClientSide::Gone
    }

    pub fn is_over(&self) -> bool {
        !self.has_client() && self.cx.link.is_over()
    }

    pub fn client_left(&mut self, now: Instant) {
        self.cx.now = now;
        self.cx.to_client.clear();
        self.part();
        self.advance();
    }

    /// Takes the client's `connection.close` or `close-ok`.
    pub(super) fn client_ends(&mut self, method: Method<'_>) {
        match (self.client, method) {
            (ClientSide::Open | ClientSide::Finished { .. }, Method::Close { .. }) => {
                self.client = ClientSide::Closing;
                self.drain(method);
            }
            (ClientSide::Leaving { .. } | ClientSide::Dismissed { .. }, Method::CloseOk) => self.part(),
            (ClientSide::Leaving { .. } | ClientSide::Dismissed { .. }, _) => {
                Method::CloseOk.write(0, &mut self.cx.to_client);
            }
            _ => {}
        }
    }

    /// Ends a client whose bytes can no longer be understood.
    pub(super) fn expel(&mut self, malformed: Malformed) {
        tracing::info!(address = %self.cx.terms.address, %malformed, "an AMQP client broke the protocol");
        let (code, text) = malformed.reply();
        Method::close(code, &text).write(0, &mut self.cx.to_client);
        self.part();
    }

    pub(super) fn broker_closes(&mut self, close: Frame<'_>) {
        self.forget_broker();
        if self.client.is_listening() {
            self.cx.to_client.push(close.bytes);
            if self.client == ClientSide::Closing {
                // The two closes have crossed, and each is owed its answer.
                Method::CloseOk.write(0, &mut self.cx.to_client);
            }
            self.client = ClientSide::Dismissed { until: self.cx.now + CLIENT_PATIENCE };
        } else if let ClientSide::Leaving { until } = self.client {
            self.client = ClientSide::Dismissed { until };
        }
    }

    pub(super) fn broker_closed(&mut self) {
        self.forget_broker();
        if self.client == ClientSide::Closing {
            Method::CloseOk.write(0, &mut self.cx.to_client);
        }
        self.client = ClientSide::Gone;
    }

    fn forget_broker(&mut self) {
        self.broker = BrokerSide::Closing;
        self.channels.clear();
    }

    /// Goes on without the client.
    fn part(&mut self) {
        self.client = ClientSide::Gone;
        self.drain(Method::close(code::SUCCESS, "the client left"));
    }

    fn drain(&mut self, close: Method<'_>) {
        if let BrokerSide::Open = self.broker {
            self.broker = BrokerSide::Draining(close.into());
            for channel in self.channels.values_mut() {
                channel.drain(None, &mut self.cx);
            }
            self.stirred.extend(self.channels.keys());
        }
    }

    #[inline]
    pub(super) fn advance_ending(&mut self) {
        match self.client {
            ClientSide::Open | ClientSide::Finished { .. } if self.cx.is_stopping() => self.advance_shutdown(),
            client if client.deadline().is_some_and(|until| until <= self.cx.now) => self.part(),
            _ => {}
        }
        if let BrokerSide::Draining(close) = &self.broker
            && !self.channels.values().any(Channel::is_draining)
        {
            self.cx.link.close(close.clone());
            self.broker = BrokerSide::Closing;
        }
    }

    fn advance_shutdown(&mut self) {
        let (now, link) = (self.cx.now, &self.cx.link);
        let has_work = link.is_in_transaction() || self.channels.values().any(Channel::has_work_in_hand);
        let until = self.client.deadline().unwrap_or(now + LULL_PATIENCE);
        self.client = match self.cx.orders.course {
            Course::Finish if has_work => ClientSide::Open,
            Course::Finish if now < until && !link.is_quiet() => ClientSide::Finished { until },
            _ => {
                Method::close(code::CONNECTION_FORCED, SHUTDOWN).write(0, &mut self.cx.to_client);
                ClientSide::Leaving { until: now + CLIENT_PATIENCE }
            }
        };
    }
}
