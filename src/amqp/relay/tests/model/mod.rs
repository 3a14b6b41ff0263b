//! A broker and a client that check all that they are sent, for tests that cut their connection anywhere.

mod broker;
mod client;
mod queue;

use std::collections::{BTreeMap, BTreeSet};

pub use broker::Broker;
pub use client::{Client, Step};
pub use queue::{Limits, Queue};

use super::Method;
use crate::amqp::wire::{Header, text};

/// The header that has each delivery's serial number.
const SERIAL: &str = "x-riprap-serial";

pub fn serial_in(header: &[u8]) -> String {
    text(Header::parse(header).unwrap().headers().get(SERIAL).unwrap().bytes).into_owned()
}

/// What has really happened, against which each side's claims are checked.
#[derive(Default)]
pub struct History {
    /// The bodies that the broker has put in a queue.
    pub stored: BTreeSet<String>,
    /// The serial numbers of the deliveries that the client has acked.
    pub acked: BTreeSet<String>,
    /// Those whose copy is confirmed in the dead-letter queue.
    pub parked: BTreeSet<String>,
    /// Those whose copy is confirmed at the tail of their own queue.
    pub republished: BTreeSet<String>,
    /// How often a client has been sent each.
    pub delivered: BTreeMap<String, u32>,
    /// The bodies that a client has acked, or that are parked.
    pub finished: BTreeSet<String>,
    /// For each body, how many of the clients' acks no ack at the broker has matched.
    unmatched_acks: BTreeMap<String, u32>,
    /// How many deliveries riprap has acked for a client that had acked an earlier one.
    pub late_acks: usize,
    /// The bodies that were parked for killing their consumer.
    pub blamed: Vec<String>,
    /// The bodies that a client has been sent.
    pub seen: BTreeSet<String>,
}

impl History {
    /// Whether the broker may be sent an ack for this delivery.
    fn match_ack(&mut self, serial: &str, body: &str) -> bool {
        if self.may_settle(serial) && !self.acked.contains(serial) {
            return true;
        }
        let is_late = !self.acked.contains(serial);
        self.late_acks += usize::from(is_late);
        let unmatched = self.unmatched_acks.get_mut(body).filter(|unmatched| **unmatched > 0);
        unmatched.map(|unmatched| *unmatched -= 1).is_some() && !(is_late && self.delivered.contains_key(serial))
    }

    fn may_settle(&self, serial: &str) -> bool {
        self.acked.contains(serial) || self.parked.contains(serial) || self.republished.contains(serial)
    }
}

/// The answer to a request that a test is seldom about.
pub fn routine_reply(request: Method<'_>) -> Option<Method<'_>> {
    let other = |class, id| Method::Other { class, id, fields: &[] };
    Some(match request {
        Method::ChannelOpen { .. } => Method::ChannelOpenOk { reserved: b"" },
        Method::ExchangeDeclare { .. } => other(40, 11),
        Method::Bind { .. } => other(50, 21),
        Method::Qos { .. } => Method::QosOk,
        Method::Consume { consumer: b"riprap.probe", .. } => {
            Method::ChannelClose { code: 406, text: b"invalid arg 'x-stream-offset'", class: 60, id: 20 }
        }
        Method::Consume { consumer, .. } => Method::ConsumeOk { consumer },
        Method::Cancel { consumer, .. } => Method::CancelOk { consumer },
        Method::ConfirmSelect { no_wait: false } => Method::ConfirmSelectOk,
        Method::TxSelect => other(90, 11),
        Method::TxCommit => other(90, 21),
        Method::TxRollback => other(90, 31),
        _ => return None,
    })
}
