//! Asking for a server connection, parting with it, and ending the session.

use std::mem;
use std::time::Instant;

use super::client::Presence;
use super::relay::{Exit, Relay};
use super::{Action, Closing, Server, Session, Want};
use crate::postgres::signal::Fault;

impl Session {
    pub(super) fn acquire(&mut self, want: Want) {
        self.server = Server::Awaited(want);
        self.client.act(Action::Acquire(want));
    }

    /// Stops waiting in the pool, and says whether the client was.
    pub(super) fn withdraw(&mut self) -> bool {
        let waiting = self.is_waiting();
        if waiting {
            self.server = Server::None;
            self.client.act(Action::Withdraw);
        }
        waiting
    }

    /// Parts with the server connection.
    pub(super) fn exit(&mut self, exit: Exit, now: Instant) {
        let Server::Attached(mut backend) = mem::replace(&mut self.server, Server::None) else {
            return;
        };
        let here = self.client.presence != Presence::Gone;
        let mut farewell = None;
        match exit {
            Exit::Release => self.client.act(backend.release()),
            Exit::Close(closing) => self.client.act(Action::Close(closing)),
            Exit::Unfit(want) => {
                self.client.act(Action::Close(Closing::Unfit));
                self.acquire(want);
            }
            Exit::Fatal(fault) => {
                self.client.act(Action::Close(Closing::Unfit));
                farewell = Some(Some(fault));
            }
            Exit::Lost(cause) => {
                self.client.act(Action::Close(cause.closing()));
                match backend.unserved() {
                    _ if !here => {}
                    Some(want) => self.acquire(want),
                    None => match Relay::new(&mut self.client, &mut backend, now).lose(&cause) {
                        Ok(mut again) => {
                            again.push(&self.inbox);
                            self.inbox = again;
                        }
                        Err(last_word) => farewell = Some(last_word),
                    },
                }
            }
        }
        if let Some(last_word) = farewell {
            self.end(last_word, now);
        }
    }

    /// Ends the session. Its server connection is still put in order, or closed.
    pub(super) fn end(&mut self, last_word: Option<Fault>, now: Instant) {
        let inside_reply = matches!(&self.server, Server::Attached(backend) if backend.is_inside_reply());
        if let Some(fault) = last_word.filter(|_| !inside_reply && self.client.presence != Presence::Gone) {
            self.client.complain(fault);
        }
        self.client.presence = Presence::Gone;
        self.inbox.clear();
        self.withdraw();
        if let Some(exit) = self.relay(now).and_then(|mut relay| relay.abandon()) {
            self.exit(exit, now);
        }
    }
}
