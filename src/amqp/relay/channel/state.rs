//! Whether a channel is opening, open or closing.

use std::time::Instant;

use crate::amqp::wire::{Method, OwnedMethod};

#[derive(Default)]
pub(super) enum ChannelState {
    #[default]
    Opening,
    Open,
    /// The client has crashed over a redelivery. More may be on their way, and each would use up a delivery unless riprap
    /// takes it and gives it back.
    Collecting {
        close: Option<OwnedMethod>,
        until: Instant,
    },
    /// The client's close waits for the parker. `close` is `None` if the whole connection is closing.
    Draining {
        close: Option<OwnedMethod>,
        until: Instant,
        must_linger: bool,
    },
    /// The close waits a moment longer. RabbitMQ holds settlements back from a busy quorum queue, and a close drops them.
    /// Or else the client has crashed, and others that crashed with it are to be cancelled before its messages return.
    Lingering {
        close: Option<OwnedMethod>,
        until: Instant,
    },
    /// One side has sent a close.
    Closing,
    Closed,
}

impl ChannelState {
    /// Whether the close is still to be sent.
    pub fn is_draining(&self) -> bool {
        matches!(self, Self::Collecting { .. } | Self::Draining { .. } | Self::Lingering { .. })
    }

    pub fn take_close(&mut self) -> Option<OwnedMethod> {
        match self {
            Self::Collecting { close, .. } | Self::Draining { close, .. } | Self::Lingering { close, .. } => {
                close.take()
            }
            _ => None,
        }
    }

    pub fn on_reply(&mut self, reply: Method<'_>) {
        match (&self, reply) {
            (Self::Opening, Method::ChannelOpenOk { .. }) => *self = Self::Open,
            (Self::Closing, Method::ChannelCloseOk) => *self = Self::Closed,
            _ => {}
        }
    }
}
