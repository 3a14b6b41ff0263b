//! The name of an exchange or a queue.

use std::fmt;

use crate::amqp::resume::DIRECT_REPLY_TO;
use crate::amqp::wire::{Method, Table, flag, text};

pub type Name = Box<[u8]>;

/// Exchanges sort first.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Object {
    Exchange(Name),
    Queue(Name),
}

impl Object {
    pub fn exchange(name: &[u8]) -> Self {
        Self::Exchange(name.into())
    }

    pub fn queue(name: &[u8]) -> Self {
        Self::Queue(name.into())
    }

    /// What a declare names.
    pub fn declared_by(method: Method<'_>) -> Option<Self> {
        match method {
            Method::ExchangeDeclare { exchange, .. } => Some(Self::exchange(exchange)),
            Method::Declare { queue, .. } => Some(Self::queue(queue)),
            _ => None,
        }
    }

    /// A bind's source and destination.
    pub fn bound_by(method: Method<'_>) -> Option<(Self, Self)> {
        match method {
            Method::Bind { exchange, queue, .. } => Some((Self::exchange(exchange), Self::queue(queue))),
            Method::ExchangeBind { source, destination, .. } => {
                Some((Self::exchange(source), Self::exchange(destination)))
            }
            _ => None,
        }
    }

    /// Whether the broker itself makes it. Clients may not declare such names.
    pub fn is_built_in(&self) -> bool {
        match self {
            Self::Exchange(name) => name.starts_with(b"amq."),
            Self::Queue(name) => name.starts_with(DIRECT_REPLY_TO),
        }
    }

    /// The passive declare that tells whether it exists.
    pub fn check(&self) -> Method<'_> {
        let (ticket, arguments) = (0, Table::default());
        match self {
            Self::Exchange(exchange) => {
                Method::ExchangeDeclare { ticket, exchange, kind: b"direct", flags: flag::exchange::PASSIVE, arguments }
            }
            Self::Queue(queue) => Method::Declare { ticket, queue, flags: flag::declare::PASSIVE, arguments },
        }
    }
}

impl fmt::Display for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exchange(name) => write!(f, "exchange {:?}", text(name)),
            Self::Queue(name) => write!(f, "queue {:?}", text(name)),
        }
    }
}
