//! A channel's life. Closing it requeues what waits, but first lets parking finish.

use std::mem;
use std::time::Instant;

use super::aside::Stage;
use super::retry::PARKING_GRACE;
use super::settle::NEVER_ISSUED;
use super::{Channel, Context};
use crate::amqp::retry::Timetable;
use crate::amqp::wire::{self, Frame, Method};

pub(super) enum Phase {
    Opening,
    Open,
    /// The client's close is put off. There is none if the whole connection is closing.
    Draining {
        close: Option<Vec<u8>>,
        until: Instant,
    },
    /// One side has sent a close.
    Closing,
    Closed,
}

impl Phase {
    pub fn answered(&mut self, answer: Method<'_>) {
        match (&self, answer) {
            (Self::Opening, Method::ChannelOpenOk { .. }) => *self = Self::Open,
            (Self::Closing, Method::ChannelCloseOk) => *self = Self::Closed,
            _ => {}
        }
    }
}

impl Channel {
    pub fn is_draining(&self) -> bool {
        matches!(self.phase, Phase::Draining { .. })
    }

    pub fn is_over(&self) -> bool {
        matches!(self.phase, Phase::Closed)
    }

    /// Takes the place of a channel that the client has not waited to see closed.
    pub fn succeed(&mut self, mut previous: Self, cx: &mut Context) {
        previous.stop(cx);
        self.inflow = previous.inflow.orphaned();
    }

    pub fn drain(&mut self, close: Option<Vec<u8>>, cx: &mut Context) {
        if let Phase::Opening | Phase::Open = self.phase {
            let until = cx.now + PARKING_GRACE;
            self.phase = Phase::Draining { close, until };
            self.advance_close(cx);
        }
    }

    pub(super) fn advance_close(&mut self, cx: &mut Context) -> Option<Instant> {
        let Phase::Draining { until, .. } = self.phase else {
            return None;
        };
        let is_parking = (self.aside.iter()).any(|(_, it)| matches!(it.stage, Stage::Parking(..)));
        if is_parking && cx.now < until {
            return Some(until);
        }
        self.stop(cx);
        None
    }

    pub(super) fn closing_client_sent(&mut self, frame: Frame<'_>, method: Option<Method<'_>>, cx: &mut Context) {
        // The protocol has the broker discard whatever follows a close, so it need not wait its turn.
        if !self.is_draining() {
            cx.to_broker.push(frame.bytes);
        }
        if let Some(method @ Method::ChannelCloseOk) = method {
            self.phase.answered(method);
        }
    }

    /// Gives the reason to pass on, in which a tag must be the client's own.
    pub(super) fn broker_closes(&mut self, reason: &[u8], cx: &mut Context) -> Vec<u8> {
        // Until the open is answered, a close is for the channel that had this number before.
        if !matches!(self.phase, Phase::Opening) {
            self.stop(cx);
        }
        match self.unknown_tag {
            Some(tag) => wire::text(reason).replace(&NEVER_ISSUED.0.to_string(), &tag.to_string()).into_bytes(),
            None => reason.to_vec(),
        }
    }

    /// Sends a close that was put off, and lets go of every message, which the broker requeues.
    fn stop(&mut self, cx: &mut Context) {
        if let Phase::Draining { close: Some(close), .. } = mem::replace(&mut self.phase, Phase::Closing) {
            cx.to_broker.push(&close);
        }
        self.forget_deliveries();
    }

    pub(super) fn forget_deliveries(&mut self) {
        self.held.clear();
        self.aside = Timetable::default();
        self.consumers.forget_deliveries();
    }
}
