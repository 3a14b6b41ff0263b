//! Finds what of a session may end up in a cached plan. The parser reads a function's constants under the session's
//! settings, and the planner puts the result of an `IMMUTABLE` function into the plan, whatever that function reads.

use std::collections::HashSet;

use memchr::memmem;

use super::graph::{Graph, Node};

/// What a stored expression has for `current_setting`, and for `current_user` and its like.
const SESSION_NODES: [&[u8]; 6] = [
    b":funcid 2077 ",
    b":funcid 3294 ",
    b"{SQLVALUEFUNCTION :op 9 ",
    b"{SQLVALUEFUNCTION :op 10 ",
    b"{SQLVALUEFUNCTION :op 11 ",
    b"{SQLVALUEFUNCTION :op 12 ",
];
/// Any function or relation may check the role's rights.
const ROLE_NODES: [&[u8]; 2] = [b":funcid ", b":relid "];
const SESSION_WORDS: [&[u8]; 8] = [
    b"current_setting",
    b"current_user",
    b"current_role",
    b"session_user",
    b"pg_settings",
    b"pg_show_all_settings",
    b"show",
    b"execute",
];
/// With the prefixes of `has_table_privilege`, `pg_has_role`, the system views and their like.
const ROLE_WORDS: [&[u8]; 4] = [b"user", b"getpgusername", b"information_schema", b"row_security_active"];
const ROLE_PREFIXES: [&[u8]; 5] = [b"has_", b"pg_has_", b"pg_stat", b"pg_user", b"pg_auth"];
/// Past this many immutable functions or readers, a plan is taken to hold anything.
const MAX_NODES: usize = 200_000;

/// What a cached plan may hold of the session that made it. Each includes those before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Folded {
    #[default]
    Nothing,
    /// Values that were read or written under its `TimeZone`, `DateStyle` and the like.
    Constants,
    /// What its role may see.
    Role,
    Anything,
}

#[derive(Default)]
pub struct Folding {
    has_constants: bool,
    /// The objects whose own code reads the session, and those whose result may depend on the role.
    session_readers: HashSet<Node>,
    role_readers: HashSet<Node>,
    immutable: Vec<Node>,
}

impl Folding {
    pub fn add_immutable(&mut self, function: Node) {
        self.immutable.extend((self.immutable.len() < MAX_NODES).then_some(function));
    }

    pub fn add_body(&mut self, function: Node, body: &[u8]) {
        self.has_constants |= body.contains(&b'\'') || body.contains(&b'$');
        let words = body.split(|byte| !byte.is_ascii_alphanumeric() && *byte != b'_');
        self.add_reader(function, words.map(read_by_word).max().unwrap_or_default());
    }

    pub fn add_tree(&mut self, users: impl Iterator<Item = Node>, tree: &[u8]) {
        let has = |nodes: &[&[u8]]| nodes.iter().any(|node| memmem::find(tree, node).is_some());
        if has(&SESSION_NODES) {
            users.for_each(|user| self.add_reader(user, Folded::Anything));
        } else if has(&ROLE_NODES) {
            let functions = users.filter(|user| matches!(user, Node::Function(_)));
            functions.for_each(|function| self.add_reader(function, Folded::Role));
        }
    }

    /// The result of `node` depends on this much of the session.
    pub fn add_reader(&mut self, node: Node, read: Folded) {
        let readers = match read {
            Folded::Nothing | Folded::Constants => return,
            Folded::Role => &mut self.role_readers,
            Folded::Anything => &mut self.session_readers,
        };
        readers.extend((readers.len() < MAX_NODES).then_some(node));
    }

    pub fn finish(self, graph: &mut Graph) -> Folded {
        let Self { has_constants, session_readers, role_readers, immutable } = self;
        if immutable.is_empty() {
            return if has_constants { Folded::Constants } else { Folded::Nothing };
        }
        let mut is_folded = |readers: HashSet<Node>| {
            readers.len().max(immutable.len()) >= MAX_NODES || {
                let readers = graph.with_users(readers);
                immutable.iter().any(|function| readers.contains(function))
            }
        };
        if is_folded(session_readers) {
            Folded::Anything
        } else if is_folded(role_readers) {
            Folded::Role
        } else {
            Folded::Constants
        }
    }
}

fn read_by_word(word: &[u8]) -> Folded {
    let is = |known: &&[u8]| word.eq_ignore_ascii_case(known);
    let starts_with = |prefix: &&[u8]| word.get(..prefix.len()).is_some_and(|it| it.eq_ignore_ascii_case(prefix));
    if SESSION_WORDS.iter().any(is) {
        Folded::Anything
    } else if ROLE_WORDS.iter().any(is) || ROLE_PREFIXES.iter().any(starts_with) {
        Folded::Role
    } else {
        Folded::Nothing
    }
}
