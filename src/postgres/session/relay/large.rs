//! Messages too large to collect, which stream to the server while their SQL is scanned.

use std::mem;
use std::sync::Arc;

use super::Relay;
use super::forward::Obstacle;
use crate::postgres::session::client::{Inflow, Step};
use crate::postgres::session::state::{Ends, Purpose, Statement};
use crate::postgres::sql::{Facts, Scanner};
use crate::postgres::wire::Frame;

pub(in crate::postgres::session) struct LargeSql {
    scanner: Scanner,
    /// Its NUL has passed.
    ended: bool,
    /// The statement's name, if this is a Parse.
    name: Option<Box<[u8]>>,
}

impl LargeSql {
    fn feed(&mut self, bytes: &[u8]) {
        if !self.ended {
            let end = memchr::memchr(0, bytes);
            self.scanner.feed(end.and_then(|end| bytes.get(..end)).unwrap_or(bytes));
            self.ended = end.is_some();
        }
    }
}

impl Relay<'_> {
    pub(super) fn large_query(&mut self, head: &[u8], frame: Frame<'_>) -> Result<(), Obstacle> {
        // Nothing can be sent ahead of it by the time that it turns out to call `lastval()`.
        self.forget_foreign_sequences(true)?;
        self.start_stream(None, head, frame)?;
        self.server.owed.push(Ends::Answered, Purpose::Relay);
        self.client.statements.set(b"", None);
        self.drop_unnamed();
        Ok(())
    }

    pub(super) fn large_parse(&mut self, name: &[u8], head: &[u8], frame: Frame<'_>) -> Result<(), Obstacle> {
        if !name.is_empty() {
            self.reserve_pin()?;
        }
        self.start_stream(Some(name.into()), head, frame)
    }

    /// With nothing owed, no error can call for a message in the middle of this one.
    fn start_stream(&mut self, name: Option<Box<[u8]>>, head: &[u8], frame: Frame<'_>) -> Result<(), Obstacle> {
        if self.must_drain() {
            return Err(Obstacle::Hold);
        }
        let scanner = Scanner::new(self.client.told.dialect(), &self.client.terms.pin_on);
        let mut sql = Box::new(LargeSql { scanner, ended: false, name });
        sql.feed(head);
        self.server.out.push(frame.raw);
        self.client.inflow = Inflow::Streaming { left: frame.rest, sql: Some(sql) };
        Ok(())
    }

    /// Sends as much of `bytes` as belongs to the message under way.
    pub fn stream(&mut self, bytes: &[u8]) -> Step {
        let Inflow::Streaming { left, sql } = &mut self.client.inflow else {
            return Step::NeedsMore;
        };
        let bytes = bytes.get(..*left).unwrap_or(bytes);
        *left -= bytes.len();
        sql.iter_mut().for_each(|sql| sql.feed(bytes));
        let finished = (*left == 0).then(|| mem::replace(&mut self.client.inflow, Inflow::Between));
        let Some(Inflow::Streaming { sql: Some(sql), .. }) = finished else {
            self.server.out.push(bytes);
            return Step::Took(bytes.len());
        };
        let facts = sql.scanner.finish();
        match sql.name {
            Some(name) => {
                self.server.out.push(bytes);
                self.parsed_verbatim(Arc::new(Statement::new(
                    &name,
                    None,
                    &[],
                    (facts, self.client.told.dialect()),
                    true,
                )));
            }
            None => self.finish_query(&facts, bytes),
        }
        Step::Took(bytes.len())
    }

    fn finish_query(&mut self, facts: &Facts, last_bytes: &[u8]) {
        self.server.requests.reopen();
        match self.suspect(facts, &[]) {
            Ok(()) => {
                self.server.out.push(last_bytes);
                self.runs(facts);
            }
            // It can still be kept from running: the server refuses a Query that does not end in a NUL.
            Err(signal) => {
                self.server.out.push(&vec![b' '; last_bytes.len()]);
                if let Some(debt) = self.server.owed.back_mut() {
                    debt.purpose = Purpose::Refuse(Box::new(signal.into()));
                }
            }
        }
        self.request().closed = true;
        self.raise_barrier();
    }
}
