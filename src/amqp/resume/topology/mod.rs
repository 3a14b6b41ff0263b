//! The exchanges, queues and bindings that one connection has declared and not deleted.
//!
//! Only what an outage can remove is restored. What is durable and gone was deleted by someone, and stays gone.

mod durability;
mod lost_queues;
mod node;
mod object;
mod redeclare;
mod temporaries;

use std::collections::{BTreeMap, BTreeSet};

use lost_queues::LostQueues;
use node::BindingState::{Bound, Missing};
use node::{Binding, BindingState, Node};
pub(super) use object::{Name, Object};
pub(super) use redeclare::{LateBindings, Redeclare};
pub use temporaries::Temporaries;

use crate::amqp::wire::{Method, OwnedMethod, Table, TableBuf, flag};

/// About 100,000 declarations. Beyond it nothing is recorded, and the connection cannot be restored.
const MAX_BYTES: usize = 16 << 20;
/// The estimated memory of a declaration, apart from its bytes.
const OVERHEAD: usize = 128;

#[derive(Default)]
pub(super) struct Topology {
    nodes: BTreeMap<Object, Node>,
    bytes: usize,
    has_overflowed: bool,
    /// After the latest outage, none of the connection's durable objects was there.
    was_emptied: bool,
    lost_queues: LostQueues,
    /// How many connections in a row were lost while riprap was finding out which objects are durable.
    unfinished_classifications: u8,
}

impl Topology {
    pub fn has_overflowed(&self) -> bool {
        self.has_overflowed
    }

    /// Records a request that succeeded.
    pub fn record(&mut self, request: Method<'_>, temporaries: &Temporaries) {
        let (exchange, queue) = (Object::exchange, Object::queue);
        if let Method::Declare { queue, .. } | Method::Delete { queue, .. } = request {
            self.lost_queues.remove(queue);
        }
        match request {
            _ if self.has_overflowed => return,
            Method::ExchangeDeclare { exchange: name, flags, .. } if flags & flag::exchange::PASSIVE == 0 => {
                self.declare(exchange(name), request, temporaries);
            }
            Method::Declare { queue: name, flags, .. } if flags & flag::declare::PASSIVE == 0 => {
                self.declare(queue(name), request, temporaries);
            }
            Method::ExchangeDelete { exchange: name, .. } => self.forget(&exchange(name)),
            Method::Delete { queue: name, .. } => self.forget(&queue(name)),
            Method::Bind { queue: to, exchange: from, routing_key, arguments, .. } => {
                self.bind(queue(to), from, routing_key, arguments);
            }
            Method::ExchangeBind { destination, source, routing_key, arguments, .. } => {
                self.bind(exchange(destination), source, routing_key, arguments);
            }
            Method::Unbind { queue: to, exchange: from, routing_key, arguments, .. } => {
                self.unbind(&queue(to), binding(&queue(to), from, routing_key, arguments));
            }
            Method::ExchangeUnbind { destination: to, source, routing_key, arguments, .. } => {
                self.unbind(&exchange(to), binding(&exchange(to), source, routing_key, arguments));
            }
            _ => {}
        }
        if self.bytes > MAX_BYTES {
            tracing::warn!("an AMQP client has declared too much for its connection to be restored after an outage");
            *self = Self { has_overflowed: true, ..Self::default() };
        }
    }

    pub fn consumed(&mut self, queue: &[u8]) {
        self.nodes.entry(Object::queue(queue)).or_default().users += 1;
    }

    pub fn unconsumed(&mut self, queue: &[u8]) {
        self.release(&Object::queue(queue));
    }

    /// The broker has cancelled a consumer. Its queue may have been deleted, so must not be redeclared.
    pub fn cancelled(&mut self, queue: &[u8]) {
        let queue = Object::queue(queue);
        if self.nodes.get(&queue).is_some_and(Node::is_temporary) { self.forget(&queue) } else { self.release(&queue) }
    }

    /// `None` if that is unknown.
    pub fn is_stream(&self, queue: &[u8]) -> Option<bool> {
        self.nodes.get(&Object::queue(queue))?.is_stream()
    }

    pub fn set_stream(&mut self, queue: &[u8], is_stream: bool) {
        if let Some(node) = self.nodes.get_mut(&Object::queue(queue)) {
            node.is_stream = Some(is_stream);
        }
    }

    pub fn is_auto_delete(&self, queue: &[u8]) -> bool {
        self.nodes.get(&Object::queue(queue)).is_some_and(Node::is_auto_delete)
    }

    /// Whether the connection owns an exclusive queue that another client could take.
    pub fn has_lock(&self) -> bool {
        self.nodes.values().any(Node::is_lock)
    }

    #[inline]
    pub fn lost_queues(&self) -> &LostQueues {
        &self.lost_queues
    }

    /// The requests that restore an auto-delete queue, with its bindings and auto-delete exchanges.
    pub fn steps_if_auto_delete(&self, queue: &[u8]) -> impl Iterator<Item = Method<'_>> {
        let queue = self.nodes.get(&Object::queue(queue)).filter(|node| node.is_auto_delete());
        queue.into_iter().flat_map(|queue| {
            let sources = queue.bindings.keys().filter_map(|(from, _)| self.nodes.get(&Object::exchange(from)));
            let nodes = sources.filter(|source| source.is_auto_delete()).chain([queue]);
            nodes.filter_map(Node::declare).chain(queue.binds(Bound))
        })
    }

    /// The broker has refused a recorded bind, since one of its ends is not there.
    pub fn bind_failed(&mut self, bind: Method<'_>) {
        self.set_binding(bind, Missing);
    }

    fn set_binding(&mut self, bind: Method<'_>, state: BindingState) {
        if let Some((Object::Exchange(source), to)) = Object::bound_by(bind)
            && let Some(entry) = self.nodes.get_mut(&to).and_then(|node| node.bindings.get_mut(&(source, bind.into())))
        {
            *entry = state;
        }
    }

    /// Marks the bindings that have a temporary end.
    fn expect_losses(&mut self, temporaries: &Temporaries) {
        let is_temporary = |(object, node): &(&Object, &Node)| {
            node.is_temporary() || node.declare.is_none() && temporaries.contains(object)
        };
        self.mark_missing(&self.nodes.iter().filter(is_temporary).map(|(object, _)| object.clone()).collect());
    }

    /// Marks the bindings that have one of these `ends`.
    fn mark_missing(&mut self, ends: &BTreeSet<Object>) {
        for (to, node) in &mut self.nodes {
            for ((source, _), state) in &mut node.bindings {
                if ends.contains(to) || ends.contains(&Object::exchange(source)) {
                    *state = Missing;
                }
            }
        }
    }

    /// The objects that are not redeclared. If the connection only consumes from them, its channels check them.
    fn objects_to_check(&self) -> impl Iterator<Item = &Object> {
        let others = self.nodes.iter().filter(|(object, node)| !node.is_temporary() && !object.is_built_in());
        let is_needed = others.clone().any(|(object, node)| {
            node.declare.is_some() || !node.bindings.is_empty() || matches!(object, Object::Exchange(_))
        });
        others.map(|(object, _)| object).filter(move |_| is_needed)
    }

    /// The objects that others declared, and whose bindings would not be restored. They may be temporary.
    fn undeclared_ends(&self) -> BTreeSet<Object> {
        let bindings = self.nodes.values().flat_map(|node| node.binds(Bound)).filter_map(Object::bound_by);
        let is_undeclared = |end: &Object| self.nodes.get(end).is_some_and(|node| node.declare.is_none());
        bindings.flat_map(<[Object; 2]>::from).filter(|end| is_undeclared(end) && !end.is_built_in()).collect()
    }

    /// Forgets the durable objects among `absent`, with their bindings, and returns those objects. An object that
    /// someone else declared may be temporary and about to come back, so its bindings are kept as missing.
    fn remove_absent(&mut self, absent: &BTreeSet<Object>, has_survivors: bool) -> Vec<Object> {
        let is_declared = |object: &&Object| self.nodes.get(object).is_some_and(|node| node.declare.is_some());
        let deleted: BTreeSet<_> = absent.iter().filter(is_declared).cloned().collect();
        self.was_emptied = !has_survivors && (self.was_emptied || !deleted.is_empty());
        let mut dropped = Vec::new();
        for (to, node) in &mut self.nodes {
            if let (Object::Queue(queue), true) = (to, self.was_emptied && deleted.contains(to)) {
                self.lost_queues.insert(queue, node.bindings.keys().map(|(_, bind)| bind.get()));
            }
            for (binding, state) in &mut node.bindings {
                let source = Object::exchange(&binding.0);
                if deleted.contains(to) || deleted.contains(&source) && *state == Bound {
                    dropped.push((to.clone(), binding.clone()));
                } else if absent.contains(to) || absent.contains(&source) {
                    *state = Missing;
                }
            }
        }
        dropped.into_iter().for_each(|(to, binding)| self.unbind(&to, binding));
        for object in &deleted {
            let declare = self.nodes.get_mut(object).and_then(|node| node.declare.take());
            self.bytes -= declare.as_ref().map_or(0, cost);
            self.prune(object);
        }
        deleted.into_iter().collect()
    }

    /// Exchanges, then queues.
    fn temporary_declares(&self) -> impl Iterator<Item = Method<'_>> {
        self.nodes.values().filter(|node| node.is_temporary()).filter_map(Node::declare)
    }

    fn temporary_declare(&self, object: &Object) -> Option<Method<'_>> {
        self.nodes.get(object).filter(|node| node.is_temporary())?.declare()
    }

    fn missing_binds(&self) -> impl Iterator<Item = Method<'_>> {
        self.nodes.values().flat_map(|node| node.binds(Missing))
    }

    fn forget_missing_bindings(&mut self) {
        let missing = self.nodes.iter().flat_map(|(to, node)| {
            node.bindings
                .iter()
                .filter(|(_, state)| **state == Missing)
                .map(|(binding, _)| (to.clone(), binding.clone()))
        });
        missing.collect::<Vec<_>>().into_iter().for_each(|(to, binding)| self.unbind(&to, binding));
    }

    fn declare(&mut self, object: Object, declare: Method<'_>, temporaries: &Temporaries) {
        let declare = OwnedMethod::from(declare);
        self.bytes += cost(&declare);
        let node = self.nodes.entry(object.clone()).or_default();
        self.bytes -= node.declare.replace(declare).as_ref().map_or(0, cost);
        // No other connection can use an exclusive queue.
        if !node.is_exclusive() {
            temporaries.record(&object, node.is_temporary());
        }
    }

    fn bind(&mut self, to: Object, source: &[u8], routing_key: &[u8], arguments: Table<'_>) {
        let binding = binding(&to, source, routing_key, arguments);
        let bytes = cost(&binding.1);
        if self.nodes.entry(to).or_default().bindings.insert(binding, Bound).is_none() {
            self.bytes += bytes;
            self.nodes.entry(Object::exchange(source)).or_default().users += 1;
        }
    }

    fn unbind(&mut self, to: &Object, binding: Binding) {
        if self.nodes.get_mut(to).is_some_and(|node| node.bindings.remove(&binding).is_some()) {
            self.bytes -= cost(&binding.1);
            self.prune(to);
            self.release(&Object::Exchange(binding.0));
        }
    }

    /// Removes one user. An auto-delete node is forgotten with its last user.
    fn release(&mut self, object: &Object) {
        if self.is_last_use(object) { self.forget(object) } else { self.prune(object) }
    }

    fn is_last_use(&mut self, object: &Object) -> bool {
        self.nodes.get_mut(object).is_some_and(|node| {
            node.users = node.users.saturating_sub(1);
            node.users == 0 && node.is_auto_delete()
        })
    }

    fn prune(&mut self, object: &Object) {
        if self.nodes.get(object).is_some_and(Node::is_unused) {
            self.nodes.remove(object);
        }
    }

    /// Forgets a node, its bindings in both directions, and any exchanges that this auto-deletes.
    fn forget(&mut self, object: &Object) {
        let mut pending = vec![object.clone()];
        while let Some(object) = pending.pop() {
            let Some(node) = self.nodes.remove(&object) else {
                continue;
            };
            self.bytes -= node.declare.as_ref().map_or(0, cost);
            for (source, bind) in node.bindings.into_keys() {
                self.bytes -= cost(&bind);
                let source = Object::Exchange(source);
                if self.is_last_use(&source) { pending.push(source) } else { self.prune(&source) }
            }
            if let (Object::Exchange(name), 1..) = (&object, node.users) {
                self.nodes.retain(|_, other| {
                    let lost = other.bindings.extract_if(.., |(source, _), _| source == name);
                    self.bytes -= lost.map(|((_, bind), _)| cost(&bind)).sum::<usize>();
                    !other.is_unused()
                });
            }
        }
    }
}

fn cost(method: &OwnedMethod) -> usize {
    method.size() + OVERHEAD
}

/// A canonical form, since a bind and its unbind may order their arguments differently.
fn binding(to: &Object, source: &[u8], routing_key: &[u8], arguments: Table<'_>) -> Binding {
    let mut entries: Vec<_> = arguments.entries().flatten().collect();
    entries.sort_by_key(|&(key, _)| key);
    let sorted = TableBuf::from_iter(entries);
    let (ticket, no_wait, arguments) = (0, false, sorted.as_table());
    let bind = match to {
        Object::Queue(queue) => Method::Bind { ticket, queue, exchange: source, routing_key, no_wait, arguments },
        Object::Exchange(destination) => {
            Method::ExchangeBind { ticket, destination, source, routing_key, no_wait, arguments }
        }
    };
    (source.into(), bind.into())
}
