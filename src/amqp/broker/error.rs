//! Why a connection or a request to a broker failed.

use std::io;

use crate::amqp::wire::{Malformed, code};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("no broker can be reached ({0})")]
    Unreachable(String),
    #[error("the connection was lost: {0}")]
    Lost(#[from] io::Error),
    #[error("the broker broke the protocol: {0}")]
    Malformed(#[from] Malformed),
    /// The broker closed the channel or the connection.
    #[error("the broker said {code} {text}")]
    Refused { code: u16, text: String },
    #[error("the broker now allows a lower {0} than the client has agreed to")]
    LimitLowered(&'static str),
    #[error("the broker did not answer in time")]
    Timeout,
    #[error("the broker is blocking publishers ({0}); clear its alarm")]
    Blocked(String),
    #[error("the message's properties do not fit the broker's frame_max of {0}; raise it")]
    HeaderTooLarge(usize),
}

impl Error {
    /// The queue does not exist. A queue whose node is down gets the same code, with another text.
    pub fn is_no_queue(&self) -> bool {
        matches!(self, Self::Refused { code: code::NOT_FOUND, text } if text.contains("no queue"))
    }

    /// The user lacks a permission, which is not the same as a refused login.
    pub fn is_forbidden(&self) -> bool {
        matches!(self, Self::Refused { code: code::ACCESS_REFUSED, text } if !text.contains("Login was refused"))
    }

    /// The connection still works.
    pub fn is_recoverable(&self) -> bool {
        self.is_channel_error() || matches!(self, Self::HeaderTooLarge(_) | Self::Malformed(_))
    }

    /// The broker refused one request, and closed only its channel.
    pub fn is_channel_error(&self) -> bool {
        self.is_forbidden() || matches!(self, Self::Refused { code: code::NOT_FOUND..=code::PRECONDITION_FAILED, .. })
    }
}
