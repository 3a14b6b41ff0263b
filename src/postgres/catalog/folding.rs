//! Finds functions that are declared `IMMUTABLE` and yet read the session. The planner puts their results into plans.

use std::collections::HashSet;

use super::graph::{Graph, Node};

/// What a stored expression has for `current_setting`, and for `current_user` and its like.
const NODES: [&[u8]; 6] = [
    b":funcid 2077 ",
    b":funcid 3294 ",
    b"{SQLVALUEFUNCTION :op 9 ",
    b"{SQLVALUEFUNCTION :op 10 ",
    b"{SQLVALUEFUNCTION :op 11 ",
    b"{SQLVALUEFUNCTION :op 12 ",
];
/// Past this many functions or readers, some immutable function is taken to read the session.
const MAX_NODES: usize = 100_000;

#[derive(Default)]
pub struct Folding {
    /// The functions, views and policies whose own code reads the session.
    readers: HashSet<Node>,
    immutable: Vec<Node>,
}

impl Folding {
    pub fn add_immutable(&mut self, function: Node) {
        self.immutable.extend((self.immutable.len() < MAX_NODES).then_some(function));
    }

    pub fn add_body(&mut self, function: Node, body: &[u8]) {
        if reads_session(body) {
            self.add_reader(function);
        }
    }

    pub fn add_tree(&mut self, users: impl Iterator<Item = Node>, tree: &[u8]) {
        if NODES.iter().any(|node| memchr::memmem::find(tree, node).is_some()) {
            users.for_each(|user| self.add_reader(user));
        }
    }

    fn add_reader(&mut self, node: Node) {
        self.readers.extend((self.readers.len() < MAX_NODES).then_some(node));
    }

    /// Whether an immutable function reads the session, itself or through anything that it runs.
    pub fn finish(self, graph: &mut Graph) -> bool {
        if self.readers.len().max(self.immutable.len()) >= MAX_NODES {
            return true;
        }
        let readers = graph.with_users(self.readers);
        self.immutable.iter().any(|function| readers.contains(function))
    }
}

fn reads_session(body: &[u8]) -> bool {
    const WORDS: [&[u8]; 4] = [b"current_setting", b"current_user", b"current_role", b"session_user"];
    let mut starts = memchr::memchr_iter(b'_', body).filter_map(|at| body.get(at.checked_sub("current".len())?..));
    starts.any(|rest| WORDS.iter().any(|word| rest.get(..word.len()).is_some_and(|it| it.eq_ignore_ascii_case(word))))
}
