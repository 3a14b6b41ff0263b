//! The commands of one channel that have not been sent yet, in order.

use std::collections::VecDeque;

use crate::amqp::resume::command::{Command, Request};
use crate::amqp::resume::state::ConnectionState;
use crate::amqp::resume::{GENERATED_PREFIX, Publish};
use crate::amqp::wire::{Method, flag, random_name};

#[derive(Default)]
pub struct Backlog {
    commands: VecDeque<Command>,
    publishes: usize,
    latest_queue: LatestQueue,
    /// The client's latest sequence number, in confirm mode.
    latest_publish: Option<u64>,
}

impl Backlog {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.commands.is_empty()
    }

    #[inline]
    pub fn publishes(&self) -> usize {
        self.publishes
    }

    pub fn push_method(&mut self, method: Method<'_>, conn: &mut ConnectionState) {
        match method {
            Method::ChannelOpen { .. } => self.latest_publish = None,
            Method::ConfirmSelect { .. } => self.latest_publish = self.latest_publish.or(Some(0)),
            _ => {}
        }
        let method = self.latest_queue.resolve(method, conn);
        self.commands.push_back(Command::Other(Request::new(method, conn)));
    }

    #[inline]
    pub fn push_publish(&mut self, publish: Publish) {
        self.latest_publish = self.latest_publish.map(|latest| latest + 1);
        self.publishes += 1;
        self.commands.push_back(Command::Publish(publish.numbered(self.latest_publish)));
    }

    /// The next command, unless that is a publish.
    #[inline]
    pub fn next_method(&self) -> Option<Method<'_>> {
        if let Command::Other(request) = self.commands.front()? { Some(request.method.get()) } else { None }
    }

    #[inline]
    pub fn pop(&mut self) -> Option<Command> {
        let command = self.commands.pop_front()?;
        self.publishes -= usize::from(matches!(command, Command::Publish(_)));
        Some(command)
    }

    /// Makes `command` the next one.
    pub fn put_back(&mut self, command: Command) {
        self.publishes += usize::from(matches!(command, Command::Publish(_)));
        self.commands.push_front(command);
    }
}

/// The last queue declared, which an empty name refers to. A new broker channel would not know it.
#[derive(Default)]
struct LatestQueue(Vec<u8>);

impl LatestQueue {
    /// Fills in an empty queue name.
    fn resolve<'a>(&'a mut self, mut method: Method<'a>, conn: &mut ConnectionState) -> Method<'a> {
        match &mut method {
            Method::Declare { queue: [], flags, .. } if *flags & flag::declare::PASSIVE != 0 => return method,
            Method::Declare { queue: [], .. } => self.0 = random_name(GENERATED_PREFIX, &mut conn.rng),
            Method::Declare { queue, .. } => queue.clone_into(&mut self.0),
            Method::ChannelOpen { .. } => self.0.clear(),
            _ => {}
        }
        match &mut method {
            Method::Bind { queue: queue @ [], routing_key: key @ [], .. }
            | Method::Unbind { queue: queue @ [], routing_key: key @ [], .. } => (*queue, *key) = (&self.0, &self.0),
            Method::Declare { queue: queue @ [], .. }
            | Method::Bind { queue: queue @ [], .. }
            | Method::Unbind { queue: queue @ [], .. }
            | Method::Purge { queue: queue @ [], .. }
            | Method::Delete { queue: queue @ [], .. }
            | Method::Consume { queue: queue @ [], .. }
            | Method::Get { queue: queue @ [], .. } => *queue = &self.0,
            _ => {}
        }
        method
    }
}
