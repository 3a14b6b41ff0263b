//! How a connection ends. Each side ends by itself, and the broker requeues whatever is unsettled.

use std::time::{Duration, Instant};

use super::Relay;
use super::channel::Channel;
use crate::amqp::wire::{Frame, Malformed, Method, code};

/// How long a client gets to answer a close, before its socket is shut.
const CLIENT_PATIENCE: Duration = Duration::from_secs(1);
/// How long the broker gets to take what is left and answer a close.
const BROKER_PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ClientSide {
    Open,
    /// It has sent a close, and waits for the answer.
    Closing,
    /// It has been sent a close.
    Dismissed {
        until: Instant,
    },
    Gone,
}

pub(super) enum BrokerSide {
    Open,
    /// Parking is under way. Afterwards it is sent the client's close, or else riprap's.
    Draining {
        close: Option<Vec<u8>>,
    },
    /// It has been sent a close.
    Closing {
        until: Instant,
    },
    Gone,
}

impl Relay {
    /// When this is false, the socket can be closed after what is left for it.
    pub fn has_client(&self) -> bool {
        self.client != ClientSide::Gone
    }

    pub fn has_broker(&self) -> bool {
        !matches!(self.broker, BrokerSide::Gone)
    }

    pub fn client_left(&mut self, now: Instant) {
        self.cx.now = now;
        self.cx.to_client.clear();
        self.client = ClientSide::Gone;
        self.drain(None);
        self.advance();
    }

    pub fn broker_left(&mut self, why: &str, now: Instant) {
        self.cx.now = now;
        self.lose_broker(why);
    }

    pub(super) fn client_closes(&mut self, close: Frame<'_>) {
        self.client = ClientSide::Closing;
        self.drain(Some(close.bytes.to_vec()));
    }

    /// After a close, the protocol has a peer ignore everything but a close and its answer.
    pub(super) fn closing_client_said(&mut self, method: Option<Method<'_>>) {
        if let ClientSide::Dismissed { .. } = self.client {
            match method {
                Some(Method::Close { .. }) => Method::CloseOk.write(0, &mut self.cx.to_client),
                Some(Method::CloseOk) => self.client = ClientSide::Gone,
                _ => {}
            }
        }
    }

    /// Ends a client whose bytes can no longer be understood.
    pub(super) fn expel(&mut self, malformed: Malformed) {
        tracing::info!(address = %self.cx.terms.address, %malformed, "an AMQP client broke the protocol");
        let (code, text) = malformed.reply();
        Method::close(code, &text).write(0, &mut self.cx.to_client);
        self.client = ClientSide::Gone;
        self.drain(None);
    }

    pub(super) fn broker_closes(&mut self, close: Frame<'_>) {
        Method::CloseOk.write(0, &mut self.cx.to_broker);
        if self.has_client() {
            self.cx.to_client.push(close.bytes);
        }
        self.dismiss_client();
    }

    pub(super) fn broker_closed(&mut self) {
        if self.client == ClientSide::Closing {
            Method::CloseOk.write(0, &mut self.cx.to_client);
            self.client = ClientSide::Gone;
        }
        self.lose_broker("it closed the connection");
    }

    pub(super) fn lose_broker(&mut self, why: &str) {
        if !self.has_broker() {
            return;
        }
        self.cx.to_broker.clear();
        if self.has_client() {
            tracing::warn!(address = %self.cx.terms.address, why, "an AMQP client lost its broker");
            let text = format!("CONNECTION_FORCED - riprap lost the broker: {why}; connect again");
            Method::close(code::CONNECTION_FORCED, &text).write(0, &mut self.cx.to_client);
        }
        self.dismiss_client();
    }

    /// Follows a close that was written to the client.
    fn dismiss_client(&mut self) {
        self.broker = BrokerSide::Gone;
        self.channels.clear();
        if self.client == ClientSide::Closing {
            // The two closes have crossed, and each is owed its answer.
            Method::CloseOk.write(0, &mut self.cx.to_client);
        }
        if self.has_client() {
            let until = self.cx.now + CLIENT_PATIENCE;
            self.client = ClientSide::Dismissed { until };
        }
    }

    fn drain(&mut self, close: Option<Vec<u8>>) {
        if let BrokerSide::Open = self.broker {
            self.broker = BrokerSide::Draining { close };
            for channel in self.channels.values_mut() {
                channel.drain(None, &mut self.cx);
            }
            self.stirred.extend(self.channels.keys());
        }
    }

    pub(super) fn ending_deadline(&self) -> Option<Instant> {
        match (self.client, &self.broker) {
            (ClientSide::Dismissed { until }, _) | (_, &BrokerSide::Closing { until }) => Some(until),
            _ => None,
        }
    }

    pub(super) fn advance_ending(&mut self) {
        let now = self.cx.now;
        match &mut self.broker {
            BrokerSide::Draining { close } if !self.channels.values().any(Channel::is_draining) => {
                match close {
                    Some(close) => self.cx.to_broker.push(close),
                    None => Method::close(code::SUCCESS, "the client left").write(0, &mut self.cx.to_broker),
                }
                let until = now + BROKER_PATIENCE;
                self.broker = BrokerSide::Closing { until };
            }
            BrokerSide::Closing { until } if *until <= now => {
                // Under an alarm the broker reads nothing, and the client may choose to wait.
                if self.is_blocked && self.client == ClientSide::Closing {
                    *until = now + BROKER_PATIENCE;
                } else {
                    self.lose_broker("it did not answer a close");
                }
            }
            _ => {}
        }
        if matches!(self.client, ClientSide::Dismissed { until } if until <= now) {
            self.client = ClientSide::Gone;
        }
    }
}
