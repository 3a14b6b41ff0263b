//! What the operator can do to a session: hold its next transaction, end it, and change its terms.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::client::{Block, Presence};
use super::{Server, Session, Terms};
use crate::postgres::signal::Signal;

/// An idle client is sent away only after this. asyncpg fails a commit that a FATAL follows at once.
const LULL: Duration = Duration::from_millis(250);

/// Whether a client may begin a transaction. One that is under way may always finish.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gate {
    Open,
    /// It may not on a connection that it holds. For any other it asks the pool, which is paused too.
    Paused,
    /// It may not at all, and is to be sent away.
    Closing,
}

impl Session {
    #[inline]
    pub fn gate(&self) -> Gate {
        self.client.gate
    }

    pub fn set_gate(&mut self, gate: Gate, now: Instant) {
        if std::mem::replace(&mut self.client.gate, gate) != gate {
            self.advance(now);
        }
    }

    /// Whether it keeps a server connection, on which nothing is going on.
    pub fn is_resting(&self) -> bool {
        matches!(&self.server, Server::Attached(backend) if backend.is_resting()) && !self.client.is_streaming()
    }

    /// When a closing gate ends the session: after its last answer, at its next request or a lull.
    #[inline]
    pub(super) fn dismissal(&self) -> Option<Instant> {
        let lull = if self.held { Duration::ZERO } else { LULL };
        (self.is_to_be_dismissed() && self.client.out.is_empty()).then(|| self.client.progress + lull)
    }

    /// Ends the session if its dismissal is due, and says whether it did.
    pub fn dismiss(&mut self, now: Instant) -> bool {
        let is_done = self.dismissal().is_some_and(|due| due <= now);
        if is_done {
            self.end(Some(Signal::shutdown().into()), now);
        }
        is_done
    }

    /// Ends the session, whatever it is doing.
    pub fn cut_off(&mut self, now: Instant) {
        let is_unanswered = matches!(&self.server, Server::Attached(backend) if backend.has_requests());
        let is_in_doubt = is_unanswered || self.client.replay.is_some();
        self.end(Some(if is_in_doubt { Signal::shutdown_in_doubt() } else { Signal::shutdown() }.into()), now);
    }

    /// Takes new terms, which only a session without a server connection may. It keeps its mode.
    pub fn agree_to(&mut self, terms: Arc<Terms>) {
        debug_assert!(!matches!(self.server, Server::Attached(_)));
        if terms.pin_on != self.client.terms.pin_on {
            self.client.statements.reread(&terms.pin_on);
            self.client.forget_scan();
        }
        self.client.terms = terms;
    }

    #[inline]
    pub(super) fn is_to_be_dismissed(&self) -> bool {
        let client = &self.client;
        client.gate == Gate::Closing
            && client.presence == Presence::Here
            && match self.server {
                Server::None => {
                    matches!(client.block, Block::None) && client.replay.is_none() && client.verdict.is_none()
                }
                _ => self.is_resting(),
            }
    }
}
