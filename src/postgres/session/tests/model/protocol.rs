//! One connection of the model server. Like Postgres, it sends only when it has to.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

use super::sql::{Engine, Outcome, error};
use super::{Database, number};
use crate::net::Buffer;
use crate::postgres::sql::{Dialect, split};
use crate::postgres::wire::backend::{Status, command_complete};
use crate::postgres::wire::frontend::{self, Message, Object};
use crate::postgres::wire::{Notice, frames, text, write};

#[derive(Default)]
pub struct Server {
    pub engine: Engine,
    /// What it has sent, and riprap has not read.
    pub wire: Buffer,
    unflushed: Buffer,
    inbox: Buffer,
    portals: BTreeMap<Vec<u8>, String>,
    /// The statements of the Query under way that have yet to run.
    query: Option<VecDeque<String>>,
    state: State,
    /// An Execute has run since the latest ReadyForQuery.
    is_pipelining: bool,
    /// Postgres 18 does not recover from a Query in an Execute's implicit transaction.
    is_confused: bool,
    has_sent_garbage: bool,
    /// How many outages there had been when it was opened.
    outages: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum State {
    #[default]
    Reading,
    Skipping,
    Sleeping,
    Copying,
    Dead,
}

impl Server {
    pub fn new(database: Rc<RefCell<Database>>) -> Self {
        let mut server = Self { outages: database.borrow().storage.outages, ..Self::default() };
        server.engine.database = database;
        server
    }

    /// Whether an outage has ended it.
    pub fn is_gone(&self) -> bool {
        self.outages != self.engine.database.borrow().storage.outages
    }

    pub fn receive(&mut self, bytes: &[u8]) {
        if self.is_gone() {
            self.state = State::Dead;
        }
        self.inbox.push(bytes);
        while !matches!(self.state, State::Sleeping | State::Dead)
            && let Some(frame) = { frames(&self.inbox).next() }.map(|frame| frame.raw.to_vec())
        {
            self.inbox.consume(frame.len());
            self.handle(&frame);
        }
    }

    /// Ends a `pg_sleep`, and says whether there was one.
    pub fn wake(&mut self) -> bool {
        let sleeps = self.state == State::Sleeping && !self.is_gone();
        if sleeps {
            self.resume(Ok("SELECT 1"));
            self.receive(&[]);
        }
        sleeps
    }

    pub fn cancel(&mut self) {
        self.interrupt("canceling statement due to user request");
    }

    pub fn interrupt(&mut self, message: &str) {
        if self.state == State::Sleeping && !self.is_gone() {
            let cancelled = error("57014", message);
            self.resume(Err(cancelled.with(Notice::ROUTINE, "ProcessInterrupts")));
            self.receive(&[]);
        }
    }

    pub fn die(&mut self, code: &str) {
        if self.state != State::Dead {
            let fatal = error(code, "terminating connection").severity("FATAL");
            fatal.write(&mut self.unflushed);
            self.flush();
            self.state = State::Dead;
        }
    }

    /// Sends bytes that no server should, and then nothing more.
    pub fn send_garbage(&mut self, bytes: &[u8]) {
        self.wire.push(bytes);
        (self.state, self.has_sent_garbage) = (State::Dead, true);
    }

    pub fn is_dead(&self) -> bool {
        self.state == State::Dead || self.is_gone()
    }

    /// Panics unless any client could have it next.
    pub fn assert_clean(&self) {
        if self.has_sent_garbage {
            return;
        }
        assert!(matches!(self.state, State::Reading | State::Dead));
        assert!(self.unflushed.is_empty() && self.inbox.is_empty() || self.is_dead());
        assert!(self.wire.is_empty() || self.is_dead(), "replies are unread");
        assert!(!self.is_pipelining && !self.is_confused, "it is in an implicit transaction");
        assert_eq!(self.engine.status, Status::Idle);
        assert!(self.engine.state.channels.is_empty() && !self.engine.has_lock, "state that pins is left");
        let is_shared = |name: &Vec<u8>| name.is_empty() || name.starts_with(b"riprap_");
        assert!(self.engine.statements.keys().all(is_shared), "a client's statement is left");
    }

    fn handle(&mut self, bytes: &[u8]) {
        let (tag, body) = (bytes[0], &bytes[5..]);
        let Ok(Some((message, _))) = Message::first(bytes) else {
            panic!("riprap sent a malformed message: {:?}", text(bytes));
        };
        let outcome = match (self.state, message) {
            (State::Copying, Message::CopyData) => match number(&text(body)) {
                Some(row) => self.engine.insert(row),
                None => return self.resume(Err(error("22P02", "invalid input syntax"))),
            },
            (State::Copying, Message::CopyEnd) if tag == b'c' => return self.resume(Ok("COPY")),
            (State::Copying, Message::CopyEnd) => {
                return self.resume(Err(error("57014", "failed")));
            }
            (State::Copying, Message::Sync | Message::Flush) => return,
            (State::Copying, _) => return self.die("08P01"),
            (_, Message::Sync) => return self.ready(),
            (State::Skipping, _) => return,
            // Read afresh, since `message` has only the start of a large one.
            (_, Message::Query { .. }) => return self.start_query(body),
            _ => self.extended(message, body),
        };
        if let Err(error) = outcome {
            self.resume(Err(error));
        }
    }

    fn extended(&mut self, message: Message<'_>, body: &[u8]) -> Result<(), Notice> {
        let statements = &mut self.engine.statements;
        let missing = || error("26000", "prepared statement does not exist");
        match message {
            Message::Parse { name, .. } => {
                let sql = text(body.split(|byte| *byte == 0).nth(1).unwrap());
                if name.is_empty() {
                    statements.remove(name);
                } else if statements.contains_key(name) {
                    return Err(error("42P05", "prepared statement already exists"));
                }
                self.engine.plan(&sql)?;
                self.engine.statements.insert(name.into(), sql.trim().into());
                self.say(b'1', b"");
            }
            Message::Bind { portal, statement, parameters } => {
                let sql = statements.get(statement).ok_or_else(missing)?.clone();
                self.engine.plan(&sql)?;
                // Of a large value only the start is at hand, which has its number.
                let has_value = frontend::values(parameters).is_some_and(|all| all.len() > 0);
                if has_value != sql.contains("$1") {
                    return Err(error("08P01", "wrong number of parameters"));
                }
                let value = number(&text(parameters.get(8..).unwrap_or_default())).unwrap_or(0);
                self.portals.insert(portal.into(), sql.replace("$1", &value.to_string()));
                self.say(b'2', b"");
            }
            Message::Describe(Object::Statement(name)) => {
                let has_rows = statements.get(name).ok_or_else(missing)?.starts_with("SELECT");
                self.say(b't', &[0, 0]);
                self.say(if has_rows { b'T' } else { b'n' }, &[0, 0][..2 * usize::from(has_rows)]);
            }
            Message::Describe(Object::Portal(_)) => self.say(b'n', b""),
            Message::Execute { portal } => {
                let sql = self.portals.remove(portal);
                let sql = sql.ok_or_else(|| error("34000", "portal does not exist"))?;
                self.is_pipelining = !["COMMIT", "ROLLBACK"].contains(&&*sql);
                self.execute(&sql);
            }
            Message::Close(object) => {
                match object {
                    Object::Statement(name) => statements.remove(name),
                    Object::Portal(name) => self.portals.remove(name),
                };
                self.say(b'3', b"");
            }
            Message::FunctionCall => self.start_query(b"SELECT\0"),
            Message::Flush => self.flush(),
            _ => {}
        }
        Ok(())
    }

    fn start_query(&mut self, body: &[u8]) {
        self.is_confused |= self.is_pipelining && self.engine.status == Status::Idle;
        self.engine.statements.remove(&b""[..]);
        self.portals.remove(&b""[..]);
        let Some(sql) = body.strip_suffix(b"\0").map(text) else {
            self.query = Some(VecDeque::new());
            return self.resume(Err(error("08P01", "invalid string in message")));
        };
        let is_survey = self.engine.database.borrow().survey(&sql).is_some();
        let statements = split(sql.as_bytes(), Dialect::default()).filter(|all| !all.is_empty() && !is_survey);
        let trim = |sql: &[u8]| text(sql).trim_matches([' ', '\n', ';']).into();
        self.query = Some(statements.unwrap_or(vec![sql.as_bytes()]).into_iter().map(trim).collect());
        self.continue_query();
    }

    fn continue_query(&mut self) {
        match self.query.as_mut().map(VecDeque::pop_front) {
            Some(Some(sql)) => self.execute(&sql),
            Some(None) => self.ready(),
            None => {}
        }
    }

    fn execute(&mut self, sql: &str) {
        if sql.starts_with("SELECT") && self.query.is_some() && self.engine.plan(sql).is_ok() {
            self.say(b'T', &[0, 0]);
        }
        match self.engine.execute(sql, &mut self.unflushed) {
            Ok(Outcome::Done(tag)) => self.resume(Ok(tag)),
            Ok(Outcome::Sleeps) => self.state = State::Sleeping,
            Ok(Outcome::CopiesIn) => {
                self.say(b'G', &[0; 3]);
                self.flush();
                self.state = State::Copying;
            }
            Err(error) => self.resume(Err(error)),
        }
    }

    /// Goes on after a statement, or after a message that has failed.
    fn resume(&mut self, outcome: Result<&str, Notice>) {
        self.state = State::Reading;
        match outcome {
            Ok("") => self.say(b'I', b""),
            Ok(tag) => command_complete(&mut self.unflushed, tag),
            Err(error) => {
                error.write(&mut self.unflushed);
                self.flush();
                self.engine.fail();
                match &mut self.query {
                    Some(rest) => rest.clear(),
                    None => self.state = State::Skipping,
                }
            }
        }
        self.continue_query();
    }

    fn ready(&mut self) {
        (self.state, self.query, self.is_pipelining) = (State::Reading, None, false);
        if self.engine.status == Status::Idle {
            self.engine.commit();
            self.portals.clear();
        }
        self.engine.report(&mut self.unflushed);
        self.engine.status.write(&mut self.unflushed);
        self.flush();
    }

    fn say(&mut self, tag: u8, body: &[u8]) {
        write(&mut self.unflushed, tag, &[body]);
    }

    fn flush(&mut self) {
        self.wire.push(&self.unflushed);
        self.unflushed.clear();
    }
}
