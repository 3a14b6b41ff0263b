//! The server's replies on their way to the client.

use std::mem;

use super::backend::Incoming;
use super::visit::Mismatch;
use super::{Cause, Relay};
use crate::postgres::session::client::Presence;
use crate::postgres::session::state::{Attempt, Debt, Portals, Purpose};
use crate::postgres::wire::backend::*;
use crate::postgres::wire::{Frame, HEADER, Malformed, Notice, frames, measure, write};

/// A row up to this size reaches the client whole or not at all, so that an error can follow.
const WHOLE_ROW: usize = 32 * 1024;
const WHOLE_MESSAGE: usize = 1024 * 1024;

impl Relay<'_> {
    pub fn receive(&mut self, mut bytes: &[u8]) -> Result<(), Cause> {
        self.server.progress = self.now;
        self.look_for_last_words(bytes)?;
        // A reply that began in an earlier read is topped up, so that the rest need not be copied.
        while !self.server.incoming.partial.is_empty() && !bytes.is_empty() {
            let mut inbox = mem::take(&mut self.server.incoming.partial);
            let needed = measure(&inbox)?.map_or(HEADER, |(tag, length)| length.min(self.collect(tag)));
            let (more, rest) = bytes.split_at(needed.saturating_sub(inbox.len()).min(bytes.len()));
            inbox.push(more);
            inbox.consume(self.replies(&inbox)?);
            (self.server.incoming.partial, bytes) = (inbox, rest);
        }
        let taken = self.replies(bytes)?;
        self.server.incoming.partial.push(bytes.get(taken..).unwrap_or_default());
        Ok(())
    }

    /// A dying server flushes the start of its answer along with its last words. None of that
    /// may reach the client, or its read could not be run again.
    #[inline]
    fn look_for_last_words(&self, bytes: &[u8]) -> Result<(), Cause> {
        let server = &*self.server;
        let is_complete = matches!(bytes, [.., READY, 0, 0, 0, 5, _]);
        let may_repeat = server.requests.front().is_some_and(|request| !request.answered && request.journal.is_some());
        if is_complete || !may_repeat || server.incoming.is_under_way() {
            return Ok(());
        }
        let notices =
            frames(bytes).take_while(|frame| frame.tag != READY).filter(|frame| matches!(frame.tag, ERROR | NOTICE));
        notices
            .map(|frame| Notice::parse(frame.body()))
            .find(Notice::ends_session)
            .map_or(Ok(()), |notice| Err(Cause::Said(notice)))
    }

    fn collect(&self, tag: u8) -> usize {
        if matches!(tag, DATA_ROW | COPY_DATA) && self.server.visit.errand.is_none() {
            WHOLE_ROW
        } else {
            WHOLE_MESSAGE
        }
    }

    /// Handles the replies at the start of `bytes`, and says how many bytes they took.
    fn replies(&mut self, bytes: &[u8]) -> Result<usize, Cause> {
        let mut rest = bytes;
        while !rest.is_empty() {
            let Incoming { left, to_client, .. } = self.server.incoming;
            let taken = if left > 0 {
                let part = rest.get(..left).unwrap_or(rest);
                self.server.incoming.left -= part.len();
                if to_client {
                    self.client.out.push(part);
                }
                part.len()
            } else if let rows @ [_, ..] = self.rows(rest) {
                self.pass(rows);
                rows.len()
            } else if let Some(frame) = Frame::first(rest, |tag| self.collect(tag))? {
                let to_client = self.reply(frame)? && self.client.presence != Presence::Gone;
                if to_client {
                    self.pass(frame.raw);
                }
                let incoming = &mut self.server.incoming;
                (incoming.left, incoming.to_client) = (frame.rest, to_client);
                frame.raw.len()
            } else {
                break;
            };
            rest = rest.get(taken..).unwrap_or_default();
        }
        Ok(bytes.len() - rest.len())
    }

    /// The run of whole rows at the start of `bytes`, if they are the client's.
    #[inline]
    fn rows<'b>(&self, bytes: &'b [u8]) -> &'b [u8] {
        let mut rest = bytes;
        while let [DATA_ROW | COPY_DATA, a, b, c, d, ..] = *rest
            && let length @ 4.. = u32::from_be_bytes([a, b, c, d])
            && let Some(after) = rest.get(1..).and_then(|rest| rest.get(length as usize..))
        {
            rest = after;
        }
        let run = bytes.len() - rest.len();
        if run > 0 && self.server.owed.front().is_some_and(|debt| debt.purpose.is_clients()) {
            &bytes[..run]
        } else {
            &[]
        }
    }

    #[inline]
    fn pass(&mut self, bytes: &[u8]) {
        self.client.out.push(bytes);
        self.note_answered();
    }

    #[inline]
    pub(super) fn note_answered(&mut self) {
        if let Some(request) = self.server.requests.oldest() {
            request.answered = true;
        }
    }

    /// Takes in one reply, and says whether it goes to the client as it is.
    fn reply(&mut self, frame: Frame<'_>) -> Result<bool, Cause> {
        let body = frame.body();
        match frame.tag {
            // The client hears of it before its next ReadyForQuery, if the value still stands then.
            PARAMETER_STATUS => {
                self.server.reported.note(body);
                Ok(false)
            }
            NOTIFICATION if self.client.presence == Presence::Gone => Ok(false),
            NOTIFICATION => Ok(match body.strip_prefix(&self.server.pid.to_be_bytes()) {
                Some(rest) if frame.rest == 0 => {
                    write(&mut self.client.out, NOTIFICATION, &[&self.client.pid.to_be_bytes(), rest]);
                    false
                }
                _ => true,
            }),
            ERROR | NOTICE => {
                let notice = Notice::parse(body);
                if notice.ends_session() {
                    Err(Cause::Said(notice))
                } else if frame.tag == NOTICE {
                    let is_clients =
                        |debt: &Debt| debt.purpose.is_clients() || matches!(debt.purpose, Purpose::Define(_));
                    Ok(self.server.visit.errand.is_none() && self.server.owed.front().is_none_or(is_clients))
                } else if let Some(errand) = &mut self.server.visit.errand {
                    errand.error = Some(notice);
                    Ok(false)
                } else {
                    self.failed(notice, frame.rest == 0)
                }
            }
            _ => match &mut self.server.visit.errand {
                Some(errand) => errand.reply(frame).map(|()| false),
                None => self.settle(frame),
            },
        }
    }

    /// Sets a reply against the oldest debt.
    fn settle(&mut self, frame: Frame<'_>) -> Result<bool, Cause> {
        let (tag, body) = (frame.tag, frame.body());
        let unexpected =
            || Cause::from(Malformed(format!("unexpected message \"{}\"", char::from(tag).escape_debug())));
        let debt = self.server.owed.front().ok_or_else(unexpected)?;
        let (is_clients, settles) = (debt.purpose.is_clients(), debt.ends.is_settled_by(tag));
        match tag {
            READY if !settles || self.server.visit.copying => return Err(unexpected()),
            COMMAND_COMPLETE if is_clients => self.completed(body),
            PARAMETER_DESCRIPTION => body.clone_into(&mut self.server.incoming.types),
            // Had more been sent, there would be no telling which of its Syncs the server ignores.
            COPY_IN if self.server.owed.len() > 1 => return Err(unexpected()),
            COPY_IN => {
                self.server.visit.copying = true;
                self.server.owed.raise_barrier();
            }
            _ => {}
        }
        let Some(debt) = settles.then(|| self.server.owed.pop()).flatten() else {
            return Ok(is_clients);
        };
        match debt.purpose {
            Purpose::Change => {
                if let Some(change) = self.server.pending.pop() {
                    self.client.statements.set(&change.name, change.statement);
                }
            }
            Purpose::Learn(statement) => {
                statement.shape.get_or_init(|| statement.described(&self.server.incoming.types, body));
            }
            Purpose::Define(parser) => {
                self.defined(parser, body);
                self.note_answered();
            }
            Purpose::Recheck(statement, alias, parser) => self.rechecked(statement, alias, parser, body),
            Purpose::ForgetSequences => self.server.foreign_sequences = false,
            _ => {}
        }
        if tag == READY {
            self.finish_request(Status::parse(body).ok_or_else(unexpected)?);
        }
        Ok(is_clients && tag != READY)
    }

    fn finish_request(&mut self, mut status: Status) {
        let (requests, visit) = (&mut self.server.requests, &mut self.server.visit);
        let Some(request) = requests.pop() else {
            return;
        };
        if status != Status::Idle {
            // The server is in a block: the guard's, or else the client's after all.
            visit.mismatch = None;
            if request.attempt == Attempt::Guarded {
                (visit.mismatch, status) = (Some(Mismatch::GuardOpen), Status::Idle);
            }
        }
        let inside = mem::replace(&mut self.server.status, status) != Status::Idle;
        let committed = request.flow.path(inside).commits;
        visit.suspicion.answered(committed || status == Status::Idle);
        visit.owes_ready = true;
        if status == Status::Idle && requests.is_empty() {
            visit.portals = Portals::default();
        }
        if !self.server.requests.is_empty() || !self.may_have_errands() {
            self.ready();
        }
    }

    /// Gives the client the ReadyForQuery that it is owed, if any.
    #[inline]
    pub(super) fn ready(&mut self) {
        if mem::take(&mut self.server.visit.owes_ready) && self.client.presence != Presence::Gone {
            self.client.told.catch_up(&self.server.reported, &mut self.client.out);
            let status = if self.server.visit.is_block_missing() { Status::Failed } else { self.server.status };
            status.write(&mut self.client.out);
        }
    }
}
