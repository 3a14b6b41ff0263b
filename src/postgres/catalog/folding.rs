//! Finds what of a session may end up in a cached plan. The parser reads a function's constants under the session's
//! settings, and the planner puts the result of an `IMMUTABLE` function into the plan, whatever that function reads.
//! It does the same in a domain's check, an index or a partition key, and no statement discards those results.

use std::collections::HashSet;

use memchr::memmem;

use super::LastingInputs;
use super::graph::{Graph, Node};
use super::objects::FIRST_OID;
use super::tree::{self, Item};
use crate::postgres::sql::{Behaviour, CacheInputs, Dialect, Token, Via, is_readable, tokenize};

/// What a stored expression has for `current_setting`, and for `current_user` and its like.
const SESSION_NODES: [&[u8]; 6] = [
    b":funcid 2077 ",
    b":funcid 3294 ",
    b"{SQLVALUEFUNCTION :op 9 ",
    b"{SQLVALUEFUNCTION :op 10 ",
    b"{SQLVALUEFUNCTION :op 11 ",
    b"{SQLVALUEFUNCTION :op 12 ",
];
const SESSION_WORDS: [&str; 8] = [
    "current_setting",
    "current_user",
    "current_role",
    "session_user",
    "pg_settings",
    "pg_show_all_settings",
    "show",
    "execute",
];
/// With the prefixes of `has_table_privilege`, `pg_has_role`, the system views and their like.
const ROLE_WORDS: [&str; 4] = ["user", "getpgusername", "information_schema", "row_security_active"];
const ROLE_PREFIXES: [&str; 5] = ["has_", "pg_has_", "pg_stat", "pg_user", "pg_auth"];
/// Past this many immutable functions or readers, a plan is taken to hold anything.
const MAX_NODES: usize = 200_000;
/// Past this many calls in one expression, their arguments are taken to be constant.
const MAX_CALLS: usize = 256;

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
    /// The functions that have a date as a constant.
    date_readers: HashSet<Node>,
    /// The built-in functions whose result depends on the role.
    role_checks: HashSet<u32>,
    immutable: Vec<Node>,
    lasting_calls: HashSet<LastingCall>,
}

/// A call in an expression that a backend simplifies only once.
#[derive(PartialEq, Eq, Hash)]
struct LastingCall {
    user: Node,
    function: Node,
    has_constant_arguments: bool,
}

impl Folding {
    pub fn add_immutable(&mut self, function: Node) {
        self.immutable.extend((self.immutable.len() < MAX_NODES).then_some(function));
    }

    /// These come before the first tree.
    pub fn add_role_check(&mut self, function: u32) {
        self.role_checks.extend((self.role_checks.len() < MAX_NODES).then_some(function));
    }

    pub fn add_body(&mut self, function: Node, language: &[u8], body: &[u8]) {
        self.has_constants |= body.contains(&b'\'') || body.contains(&b'$');
        self.add_reader(function, read_by_body(language, body));
        if body.split(|byte| *byte == b'\'').skip(1).any(starts_with_date) {
            self.add_reader(function, Folded::Constants);
        }
    }

    pub fn add_tree(&mut self, users: impl Iterator<Item = Node>, tree: &[u8]) {
        let reads_session = SESSION_NODES.iter().any(|node| memmem::find(tree, node).is_some());
        for user in users {
            if reads_session {
                self.add_reader(user, Folded::Anything);
            } else if matches!(user, Node::Function(_)) && self.checks_rights(tree) {
                self.add_reader(user, Folded::Role);
            }
        }
    }

    fn checks_rights(&self, tree: &[u8]) -> bool {
        let mut checks = false;
        tree::read(tree, |item| match item {
            Item::Relation(relation) => checks |= relation != 0,
            Item::Call(function, _) | Item::Function(function) => checks |= self.role_checks.contains(&function),
            _ => {}
        });
        checks
    }

    pub fn add_lasting_tree(&mut self, user: Node, tree: &[u8]) {
        let mut calls = 0;
        tree::read(tree, |item| {
            let (function, has_constant_arguments) = match item {
                Item::Call(function, rest) => (function, calls >= MAX_CALLS || !tree::has_variable_argument(rest)),
                Item::Function(function) => (function, false),
                _ => return,
            };
            calls += 1;
            let call = LastingCall { user, function: Node::Function(function), has_constant_arguments };
            self.lasting_calls.extend((function >= FIRST_OID).then_some(call));
        });
    }

    /// The result of `node` depends on this much of the session.
    pub fn add_reader(&mut self, node: Node, read: Folded) {
        let readers = match read {
            Folded::Nothing => return,
            Folded::Constants => &mut self.date_readers,
            Folded::Role => &mut self.role_readers,
            Folded::Anything => &mut self.session_readers,
        };
        readers.extend((readers.len() < MAX_NODES).then_some(node));
    }

    /// Gives what plans may hold, and the settings on which caches that last as long as the backend depend.
    pub fn finish(self, graph: &mut Graph) -> (Folded, LastingInputs) {
        let mut inputs = if self.follow_formats(graph) { CacheInputs::FORMATS } else { CacheInputs::NONE };
        if self.immutable.is_empty() {
            let folded = if self.has_constants { Folded::Constants } else { Folded::Nothing };
            return (folded, LastingInputs { session: inputs, transaction: inputs });
        }
        let (folds_role, keeps_role) = self.follow(&self.role_readers, &Behaviour::filling_lasting_cache(), graph);
        let (folds_session, _) = self.follow(&self.session_readers, &Behaviour::keeping_globals(), graph);
        let folded = match (folds_session, folds_role) {
            (true, _) => Folded::Anything,
            (_, true) => Folded::Role,
            _ => Folded::Constants,
        };
        inputs.add(if keeps_role { CacheInputs::ROLE } else { CacheInputs::NONE });
        (folded, LastingInputs { session: inputs, transaction: inputs })
    }

    /// Says whether a backend may keep a value that was read under the session's `TimeZone`, `DateStyle` and the like.
    fn follow_formats(&self, graph: &mut Graph) -> bool {
        if self.lasting_calls.is_empty() {
            return false;
        }
        let (reads, immutable) = (self.runs_any(&self.date_readers, graph), HashSet::<_>::from_iter(&self.immutable));
        self.mark_kept(&Behaviour::filling_lasting_cache(), graph, |call| {
            reads(&call.function) || (call.has_constant_arguments && immutable.contains(&call.function))
        })
    }

    /// Says whether an immutable function runs one of these `readers`, and whether a backend may keep such a result.
    fn follow(&self, readers: &HashSet<Node>, behaviour: &Behaviour, graph: &mut Graph) -> (bool, bool) {
        let folded: HashSet<_> = self.immutable.iter().copied().filter(self.runs_any(readers, graph)).collect();
        // The planner may put the body of a function in place of its call.
        let callers = if self.lasting_calls.is_empty() { HashSet::new() } else { graph.all_users(&folded) };
        let is_kept = self.mark_kept(behaviour, graph, |call| {
            callers.contains(&call.function) || (call.has_constant_arguments && folded.contains(&call.function))
        });
        (!folded.is_empty(), is_kept)
    }

    /// A test of whether a function is one of `readers` or runs one.
    fn runs_any<'a>(&self, readers: &'a HashSet<Node>, graph: &mut Graph) -> impl Fn(&Node) -> bool + use<'a> {
        let (users, is_too_many) = (graph.all_users(readers), readers.len().max(self.immutable.len()) >= MAX_NODES);
        move |function| is_too_many || readers.contains(function) || users.contains(function)
    }

    /// Gives `behaviour` to each object with a call whose result a backend keeps. Says whether there is any.
    fn mark_kept(&self, behaviour: &Behaviour, graph: &mut Graph, is_kept: impl Fn(&LastingCall) -> bool) -> bool {
        let kept = Vec::from_iter(self.lasting_calls.iter().filter(|call| is_kept(call)));
        kept.iter().for_each(|call| graph.does(call.user, behaviour, Via::Same));
        !kept.is_empty()
    }
}

/// A regular expression for the names of the built-in functions whose result depends on the role.
pub fn role_functions() -> String {
    format!("^({}|{}|(current|session)_user)", ROLE_PREFIXES.join("|"), ROLE_WORDS.join("|"))
}

/// Whether it starts as `2026-01-31` and `31/1/26` do.
fn starts_with_date(text: &[u8]) -> bool {
    let mut fields = text.splitn(3, |byte| matches!(byte, b'-' | b'/' | b'.'));
    let is_number = |field: &[u8]| (1..=4).contains(&field.len()) && field.iter().all(u8::is_ascii_digit);
    fields.next().is_some_and(is_number)
        && fields.next().is_some_and(is_number)
        && fields.next().and_then(<[u8]>::first).is_some_and(u8::is_ascii_digit)
}

/// Strings count, since they may be run as SQL. Comments do not.
fn read_by_body(language: &[u8], body: &[u8]) -> Folded {
    let most = read_by_text(body);
    // Where a string ends may depend on `standard_conforming_strings`.
    if most == Folded::Nothing || !is_readable(language) || memmem::find(body, b"\\'").is_some() {
        return most;
    }
    let mut read = Folded::Nothing;
    tokenize(body, Dialect::default(), |token| match token {
        Token::Word(text) | Token::Name(text) | Token::String(Some(text)) => read = read.max(read_by_text(text)),
        Token::String(None) => read = most,
        _ => {}
    });
    read
}

fn read_by_text(text: &[u8]) -> Folded {
    text.split(|byte| !byte.is_ascii_alphanumeric() && *byte != b'_').map(read_by_word).max().unwrap_or_default()
}

fn read_by_word(word: &[u8]) -> Folded {
    let is = |known: &&str| word.eq_ignore_ascii_case(known.as_bytes());
    let starts_with =
        |prefix: &&str| word.get(..prefix.len()).is_some_and(|it| it.eq_ignore_ascii_case(prefix.as_bytes()));
    if SESSION_WORDS.iter().any(is) {
        Folded::Anything
    } else if ROLE_WORDS.iter().any(is) || ROLE_PREFIXES.iter().any(starts_with) {
        Folded::Role
    } else {
        Folded::Nothing
    }
}
