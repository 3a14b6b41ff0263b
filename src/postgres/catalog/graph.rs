//! Which object runs which, and so what each may do in the end.

use std::collections::{HashMap, HashSet, VecDeque};

use crate::postgres::sql::{Behaviour, Name, Pin, Use, Via};

/// These bound a survey's memory to about 100 MB.
const MAX_EDGES: usize = 500_000;
const MAX_BEHAVIOURS: usize = 400_000;
const MAX_SETTINGS: usize = 500_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Node {
    /// Whatever has this name, in any schema.
    Name(Name, Use),
    Function(u32),
    /// A built-in function, by the name of its C symbol.
    Symbol(Name),
    Relation(u32, Use),
    /// Making a row of a relation, which makes a value for each column.
    Row(u32),
    /// Checking that a row belongs in a partition, by the keys of all the tables above it.
    PartitionKey(u32),
    /// Making a value of a type, which checks its domain.
    Type(u32),
    /// Having a value of a type, which may be cast or compared.
    Value(u32),
    /// The same as `Type`, if that is known to set state. It is for uses that only might make a value.
    StatefulType(u32),
}

/// The catalog is too large to survey.
pub struct TooLarge;

#[derive(Default)]
pub struct Graph {
    /// What is run, what runs it, and how.
    edges: Vec<(Node, Node, Via)>,
    /// Only the nodes that do something.
    behaviours: HashMap<Node, Behaviour>,
    /// The nodes whose behaviour has grown since it was last passed on.
    changed: VecDeque<Node>,
    relation_names: HashMap<u32, Name>,
    settings: usize,
}

impl Graph {
    pub fn is_too_large(&self) -> bool {
        self.edges.len() > MAX_EDGES || self.behaviours.len() > MAX_BEHAVIOURS || self.settings > MAX_SETTINGS
    }

    pub fn name_relation(&mut self, relation: u32, name: Name) {
        self.relation_names.insert(relation, name);
    }

    pub fn runs(&mut self, user: Node, used: Node, via: Via) {
        if user != used {
            self.edges.push((used, user, via));
        }
    }

    pub fn does(&mut self, node: Node, behaviour: &Behaviour, via: Via) {
        let mut passed = Behaviour::default();
        if !passed.include(behaviour, via) {
            return;
        }
        let known = self.behaviours.entry(node).or_default();
        let settings = known.setting_count();
        if known.include(&passed, Via::Same) {
            self.settings += known.setting_count() - settings;
            self.changed.push_back(node);
        }
    }

    /// All that run one of the `used` nodes, directly or through others.
    pub fn all_users(&mut self, used: &HashSet<Node>) -> HashSet<Node> {
        self.sort_edges();
        let (mut unvisited, mut nodes) = (Vec::from_iter(used.iter().copied()), HashSet::new());
        while let Some(node) = unvisited.pop() {
            let name = match node {
                Node::Relation(relation, how) => self.relation_names.get(&relation).map(|name| Node::Name(*name, how)),
                _ => None,
            };
            let users = self.users(node).map(|(user, _)| user).chain(name);
            unvisited.extend(users.filter(|user| nodes.insert(*user)));
        }
        nodes
    }

    fn sort_edges(&mut self) {
        self.edges.sort_unstable();
        self.edges.dedup();
    }

    /// What runs `node`, and how. The edges must be sorted.
    fn users(&self, node: Node) -> impl Iterator<Item = (Node, Via)> {
        let edges = self.edges.iter().skip(self.edges.partition_point(|(used, ..)| *used < node));
        edges.take_while(move |(used, ..)| *used == node).map(|(_, user, via)| (*user, *via))
    }

    /// What each use of each name may do.
    pub fn close(mut self) -> Result<Vec<(Name, Use, Behaviour)>, TooLarge> {
        self.sort_edges();
        // Behaviours only grow, and each has a bounded size, so cycles end.
        while let Some(node) = self.changed.pop_front() {
            let behaviour = self.behaviours.get(&node).cloned().unwrap_or_default();
            for (user, via) in Vec::from_iter(self.users(node)) {
                self.does(user, &behaviour, via);
            }
            self.pass_implicitly(node, &behaviour);
            if self.is_too_large() {
                return Err(TooLarge);
            }
        }
        let named = self.behaviours.into_iter().filter_map(|(node, behaviour)| match node {
            Node::Name(name, how) => Some((name, how, behaviour)),
            _ => None,
        });
        Ok(named.collect())
    }

    /// The edges that every relation and every name has. They are not stored, since most objects do nothing.
    fn pass_implicitly(&mut self, node: Node, behaviour: &Behaviour) {
        match node {
            Node::Relation(relation, how) => {
                if let Some(&name) = self.relation_names.get(&relation) {
                    self.does(Node::Name(name, how), behaviour, Via::Same);
                }
                for write in Use::WRITES.into_iter().filter(|_| how == Use::Mention) {
                    self.does(Node::Relation(relation, write), behaviour, Via::Call);
                }
            }
            Node::Row(relation) => {
                self.does(Node::Relation(relation, Use::Insert), behaviour, Via::Same);
                self.does(Node::Relation(relation, Use::Update), behaviour, Via::NoDraws);
            }
            Node::PartitionKey(relation) => {
                for write in [Use::Insert, Use::Update] {
                    self.does(Node::Relation(relation, write), behaviour, Via::Call);
                }
            }
            Node::Type(of) if behaviour.leaves_state() => {
                self.does(Node::StatefulType(of), behaviour, Via::NoDraws);
                self.does(Node::Name(Name::ANY_TYPE, Use::Call), behaviour, Via::NoDraws);
            }
            Node::Value(of) => self.does(Node::Type(of), behaviour, Via::Call),
            // What a login trigger has made is on every connection, so each client needs a new one of its own.
            Node::Name(Name::LOGIN, _) if !behaviour.pins().is_empty() => {
                self.does(Node::Name(Name::STATEMENT, Use::Call), &Behaviour::pinning(Pin::ServerCode), Via::Same);
            }
            Node::Name(name, how) if !name.is_constant() => {
                // `name(…)` may be a cast, and `schema.name` a type.
                for other in [Use::Call, Use::Field].into_iter().filter(|_| how == Use::Mention) {
                    self.does(Node::Name(name, other), behaviour, Via::Same);
                }
                self.does(Node::Name(name, Use::Any), behaviour, Via::Same);
                // Only a function of a row is a candidate for `row.%I`, and those have edges of their own.
                if how != Use::Field {
                    self.does(Node::Name(Name::ANY, how), behaviour, Via::Guess);
                }
                if how == Use::Mention {
                    self.does(Node::Name(Name::ANY, Use::Field), behaviour, Via::Guess);
                }
                if name.is_non_ascii() {
                    self.does(Node::Name(Name::ANY_NON_ASCII, how), behaviour, Via::Same);
                }
                self.does(Node::Name(Name::UNREADABLE, Use::Call), &behaviour.reachable_part(), Via::Same);
                if behaviour.outlives_reset() {
                    self.does(Node::Name(Name::UNREADABLE, Use::Call), &Behaviour::keeping_globals(), Via::Same);
                }
            }
            _ => {}
        }
    }
}
