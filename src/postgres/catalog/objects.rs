//! Turns the rows of `read.sql` into a catalog: for each kind of object, when the server runs its code.

use std::collections::{HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use super::folding::{Folded, Folding};
use super::graph::{Graph, Node, TooLarge};
use super::settings::CustomSettings;
use super::tree::{self, Item};
use super::variables::Variables;
use super::{Catalog, Hazards, extensions};
use crate::postgres::sql::{Behaviour, Code, Draws, Index, Name, Pin, Use, Via};
use crate::postgres::wire::number;

const MAX_NAMES: usize = 500_000;
/// A stored expression with more calls of watched built-in functions than this counts as unreadable.
const MAX_WATCHED_CALLS: usize = 256;
/// Lower OIDs are built in.
pub const FIRST_OID: u32 = 16384;
/// The OID of the type `internal`.
const INTERNAL: u32 = 2281;
/// The built-in types that accept a row: `record`, `any`, and `anyelement` and its like.
const ANY_ROW: [u32; 6] = [2249, 2276, 2283, 2776, 5077, 5079];

/// Words that can come before a parenthesis in a definition, and that the server does not list as keywords.
const OTHER_WORDS: [&[u8]; 4] = [b"hash", b"list", b"modulus", b"remainder"];

// The bits of `pg_trigger.tgtype`.
const BEFORE_OR_INSTEAD: u32 = 2 | 64;
const TRIGGER_EVENTS: [(u32, Use); 4] = [(4, Use::Insert), (8, Use::Delete), (16, Use::Update), (32, Use::Rebuild)];

pub struct Object<'a> {
    pub kind: &'a [u8],
    pub id: u32,
    pub other: u32,
    pub name: &'a [u8],
    pub details: &'a [u8],
    /// `None` if it is too long.
    pub code: Option<&'a [u8]>,
}

#[derive(Default)]
pub struct Objects {
    graph: Graph,
    /// The names of the database's own objects.
    names: HashSet<Name>,
    builtin_names: Vec<Name>,
    /// The built-in functions that the lexer reports.
    watched: HashMap<u32, Box<[u8]>>,
    /// `pg_class.relkind`.
    relation_kinds: HashMap<u32, u8>,
    settings: CustomSettings,
    folding: Folding,
    variables: Variables,
}

impl Objects {
    pub fn add(&mut self, object: Object<'_>) {
        use Use::{Delete, Insert, Mention, Rebuild, Update};
        if self.is_too_large() {
            return;
        }
        let Object { kind, id, other, name, details, code } = object;
        let names = || name.split(|byte| *byte == 1).map(Name::of);
        let on = |how| Node::Relation(id, how);
        let called = |name| Node::Name(name, Use::Call);
        match kind {
            b"names" => self.names.extend(names()),
            b"builtin" => self.builtin_names.extend(names()),
            b"relation" => self.relation(id, name, details),
            b"type" => self.data_type(object),
            b"range" => self.contains_type(id, other),
            b"operator" => {
                self.names.insert(Name::of_operator(name));
                self.graph.runs(called(Name::of_operator(name)), Node::Function(other), Via::Call);
            }
            b"watched" => self.watched_function(id, name, details),
            b"rights" => self.folding.add_role_check(id),
            b"function" => self.function(object),
            b"body" => self.expression(&[(Node::Function(id), Via::Call)], code),
            b"clause" => self.set_clause(id, code.unwrap_or_default()),
            b"aggregate" => self.graph.runs(Node::Function(id), Node::Function(other), Via::Call),
            b"cast" => self.cast(id, number(details).unwrap_or(0), other),
            b"support" => self.graph.runs(value_of(id), Node::Function(other), Via::Call),
            b"column" => self.column(id, other, !details.is_empty()),
            b"default" => self.expression(&[(on(Insert), Via::NewRow), (on(Update), Via::NoDraws)], code),
            b"check" if id == 0 => self.lasting_expression(Node::Type(other), [Node::Type(other)], code),
            b"check" => self.expression(&[(on(Insert), Via::Call), (on(Update), Via::Call)], code),
            b"key" => self.lasting_expression(on(Mention), [Node::PartitionKey(id)], code),
            b"index" => self.lasting_expression(on(Mention), [on(Insert), on(Update), called(Name::MAINTENANCE)], code),
            b"statistics" => self.expression(&[(called(Name::MAINTENANCE), Via::Call)], code),
            b"policy" => self.expression(&[(on(Mention), Via::Call)], code),
            b"reference" => self.foreign_key(id, other, details),
            b"child" if self.relation_kinds.contains_key(&id) => {
                for how in [Mention, Insert, Update, Delete, Rebuild] {
                    self.graph.runs(on(how), Node::Relation(other, how), Via::Same);
                }
                self.graph.runs(Node::PartitionKey(other), Node::PartitionKey(id), Via::Call);
                // An update may move a row to another partition.
                for how in [Insert, Delete] {
                    self.graph.runs(on(Update), Node::Relation(other, how), Via::NoDraws);
                }
            }
            b"trigger" => self.trigger(id, other, details, code),
            b"rule" => self.rule(id, details, code),
            b"event" if details == b"login" => self.graph.runs(called(Name::LOGIN), Node::Function(other), Via::Call),
            b"event" => self.graph.runs(called(Name::DDL), Node::Function(other), Via::Call),
            _ => {}
        }
    }

    pub fn finish(mut self) -> Result<Catalog, TooLarge> {
        if self.is_too_large() {
            return Err(TooLarge);
        }
        let (folded, lasting_inputs) = self.folding.finish(&mut self.graph);
        let lasting_inputs = lasting_inputs.with(self.variables.finish(&mut self.graph));
        let uses = self.graph.close()?;
        let digest = uses.iter().filter(|(.., behaviour)| behaviour.affects_sharing()).map(|(name, how, behaviour)| {
            let mut hasher = DefaultHasher::new();
            (name, how, behaviour.sharing_part()).hash(&mut hasher);
            hasher.finish()
        });
        let digest = digest.fold(0, u64::wrapping_add);
        let has = |wanted| uses.iter().any(|(name, _, behaviour)| *name == wanted && behaviour.affects_session());
        let hazards = Hazards {
            outlives_reset: has(Name::UNREADABLE) || has(Name::LOGIN) || !lasting_inputs.session.is_empty(),
            has_stateful_type: has(Name::ANY_TYPE),
            folded,
            lasting_inputs,
            uses_channels: uses.iter().any(|(.., behaviour)| behaviour.pins().contains(Pin::Listen)),
        };
        let mut known = self.builtin_names;
        known.extend(self.names.into_iter().chain(OTHER_WORDS.map(Name::of)));
        let index = Some(Arc::new(Index::new(&known, uses)));
        Ok(Catalog { index, digest, hazards, custom_settings: self.settings.finish(), ..Catalog::default() })
    }

    fn is_too_large(&self) -> bool {
        self.graph.is_too_large()
            || self.names.len().max(self.relation_kinds.len()).max(self.variables.len()) + self.builtin_names.len()
                > MAX_NAMES
    }

    fn relation(&mut self, id: u32, name: &[u8], kind: &[u8]) {
        self.names.insert(Name::of(name));
        self.relation_kinds.insert(id, kind.first().copied().unwrap_or(0));
        let behaviour = match kind {
            [b'f', ..] => Some(Behaviour::external()),
            [_, b'u'] => Some(Behaviour::unlogged()),
            _ => None,
        };
        if let Some(behaviour) = behaviour {
            for how in [Use::Mention, Use::Rebuild] {
                self.graph.does(Node::Relation(id, how), &behaviour, Via::Same);
            }
        }
        // The lexer knows `pg_settings` by name. With a name here, it would be a candidate for every `UPDATE %I`.
        if id < FIRST_OID && name == b"pg_settings" {
            self.graph.does(Node::Relation(id, Use::Update), &Behaviour::pinning(Pin::UnknownSetting), Via::Same);
            self.folding.add_reader(Node::Relation(id, Use::Mention), Folded::Anything);
        } else {
            self.graph.name_relation(id, Name::of(name));
            // Its grants and policies may differ between roles.
            self.folding.add_reader(Node::Relation(id, Use::Mention), Folded::Role);
        }
    }

    fn data_type(&mut self, Object { id, other: relation, name, details, code, .. }: Object<'_>) {
        let mut oids = numbers(details);
        let (array, base) = (oids.next().unwrap_or(0), oids.next().unwrap_or(0));
        let (name, kind) = (Name::of(name), self.relation_kinds.get(&relation).copied());
        self.names.insert(name);
        self.variables.add_type(name, oids.next().unwrap_or(0), oids.next().unwrap_or(0));
        self.contains_type(array, id);
        self.contains_type(id, base);
        if kind.is_some() {
            self.graph.runs(Node::Type(id), Node::Row(relation), Via::NoDraws);
        }
        // A table's name is nearly always the table, and reading that checks no domain.
        let named = if matches!(kind, None | Some(b'c')) { Node::Type(id) } else { Node::Value(id) };
        self.graph.runs(Node::Name(name, Use::Mention), named, Via::NoDraws);
        self.expression(&[(Node::Type(id), Via::NewRow)], code);
    }

    fn contains_type(&mut self, outer: u32, inner: u32) {
        if outer >= FIRST_OID && inner >= FIRST_OID {
            self.graph.runs(Node::Type(outer), Node::Type(inner), Via::Same);
            self.graph.runs(Node::Value(outer), Node::Value(inner), Via::Same);
        }
    }

    fn column(&mut self, relation: u32, of_type: u32, is_identity: bool) {
        if is_identity {
            self.graph.does(Node::Relation(relation, Use::Insert), &Behaviour::drawing(Draws::HiddenValue), Via::Same);
        }
        if of_type >= FIRST_OID {
            self.graph.runs(Node::Row(relation), Node::Type(of_type), Via::Same);
            self.graph.runs(Node::Relation(relation, Use::Mention), Node::Value(of_type), Via::Call);
            // The table's name may be that of its row type.
            self.graph.runs(Node::Relation(relation, Use::Mention), Node::StatefulType(of_type), Via::NoDraws);
        }
    }

    /// A cast may be implicit, so it goes with the values of whichever of its types is the database's own.
    fn cast(&mut self, source: u32, target: u32, function: u32) {
        let user = if target >= FIRST_OID { Node::Type(target) } else { value_of(source) };
        self.graph.runs(user, Node::Function(function), Via::Call);
        if source >= FIRST_OID {
            self.graph.runs(Node::Value(source), Node::Function(function), Via::Call);
        }
    }

    fn foreign_key(&mut self, referenced: u32, referencing: u32, actions: &[u8]) {
        let mut runs = |event, how| {
            self.graph.runs(Node::Relation(referenced, event), Node::Relation(referencing, how), Via::Call);
        };
        runs(Use::Rebuild, Use::Rebuild);
        // Cascade, set null and set default.
        match actions.first() {
            Some(b'c') => runs(Use::Delete, Use::Delete),
            Some(b'n' | b'd') => runs(Use::Delete, Use::Update),
            _ => {}
        }
        if matches!(actions.get(1), Some(b'c' | b'n' | b'd')) {
            runs(Use::Update, Use::Update);
        }
    }

    fn trigger(&mut self, relation: u32, function: u32, details: &[u8], condition: Option<&[u8]>) {
        let mut details = numbers(details);
        let bits = details.next().unwrap_or(u32::MAX);
        let call = if details.next() == Some(1) { Via::Deferred } else { Via::Call };
        for (_, how) in TRIGGER_EVENTS.into_iter().filter(|(bit, _)| bits & bit != 0) {
            let via = if how == Use::Insert && bits & BEFORE_OR_INSTEAD != 0 { Via::NewRow } else { call };
            self.graph.runs(Node::Relation(relation, how), Node::Function(function), via);
            self.expression(&[(Node::Relation(relation, how), Via::Call)], condition);
        }
    }

    fn rule(&mut self, relation: u32, event: &[u8], tree: Option<&[u8]>) {
        let (how, via) = match event {
            b"2" => (Use::Update, Via::Call),
            b"3" => (Use::Insert, Via::Same),
            b"4" => (Use::Delete, Via::Call),
            _ if self.relation_kinds.get(&relation) == Some(&b'm') => (Use::Rebuild, Via::Call),
            _ => (Use::Mention, Via::Call),
        };
        let relations = self.read_tree(&[(Node::Relation(relation, how), via)], tree);
        // A write to a view may go to a relation that it reads.
        for base in relations.into_iter().filter(|_| how == Use::Mention) {
            for write in Use::WRITES {
                self.graph.runs(Node::Relation(relation, write), Node::Relation(base, write), Via::Same);
            }
        }
    }

    /// Its arguments are unknown when an operator or an alias calls it.
    fn watched_function(&mut self, id: u32, name: &[u8], symbol: &[u8]) {
        let behaviour = call_behaviour(name, b"$1, $2, $3");
        if !behaviour.is_empty() {
            self.watched.insert(id, name.into());
            self.graph.does(Node::Function(id), &behaviour, Via::Same);
            self.graph.does(Node::Symbol(Name::of(symbol)), &behaviour, Via::Same);
        }
    }

    fn function(&mut self, Object { id, other: schema, name, details, code, .. }: Object<'_>) {
        let (node, mut details) = (Node::Function(id), details.splitn(3, |byte| *byte == b' '));
        let mut detail = || details.next().unwrap_or_default();
        let (flags, language, types) = (detail(), detail(), detail());
        let (takes_one_argument, is_immutable) = (flags.starts_with(b"1"), flags.ends_with(b"i"));
        self.graph.runs(Node::Name(Name::of(name), Use::Call), node, Via::Call);
        if language == b"plpgsql" {
            self.variables.add_function(id, Name::of(name), schema, code.unwrap_or_default());
        }
        if takes_one_argument {
            self.graph.runs(Node::Name(Name::of(name), Use::Field), node, Via::Call);
            // The result's type comes first.
            if numbers(types).nth(1).is_some_and(|oid| oid >= FIRST_OID || ANY_ROW.contains(&oid)) {
                self.graph.runs(Node::Name(Name::ANY, Use::Field), node, Via::Guess);
            }
        }
        for of_type in numbers(types).filter(|oid| *oid >= FIRST_OID) {
            self.graph.runs(node, Node::Type(of_type), Via::NoDraws);
        }
        if language == b"untrusted" {
            self.graph.does(node, &Behaviour::external(), Via::Same);
        }
        match (language, code) {
            (b"c", library) => {
                self.graph.does(node, &extensions::behaviour(name), Via::Same);
                // Support functions, which only the server can call, are often left volatile.
                if flags.ends_with(b"v") && !numbers(types).any(|oid| oid == INTERNAL) {
                    self.graph.does(node, &extensions::of_volatile(library.unwrap_or_default()), Via::Same);
                }
            }
            (b"internal", symbol) => {
                self.graph.runs(node, Node::Symbol(Name::of(symbol.unwrap_or_default())), Via::Call)
            }
            (_, body) => {
                self.body(node, language, body.unwrap_or_default());
                if body.is_none() {
                    self.graph.does(node, &Behaviour::unreadable(), Via::Same);
                }
                if is_immutable {
                    self.folding.add_immutable(node);
                }
            }
        }
    }

    /// The server undoes a function's `SET` clause when the function returns, but not what was done under it.
    fn set_clause(&mut self, function: u32, clause: &[u8]) {
        let mut parts = clause.splitn(2, |byte| *byte == b'=');
        let (name, value) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
        self.graph.does(Node::Function(function), &Behaviour::of_set_clause(name, value), Via::Same);
        if name == b"search_path" {
            self.variables.add_own_path(function, value);
        }
    }

    fn body(&mut self, function: Node, language: &[u8], body: &[u8]) {
        let Code { behaviour, mut links } = Code::read(language, body);
        self.settings.search(body);
        self.folding.add_body(function, language, body);
        self.graph.does(function, &behaviour, Via::Same);
        links.retain(|(name, ..)| name.is_constant() || self.names.contains(name));
        // A function that closes its own dblink connection needs no pin, but an error may leave the connection open.
        if links.iter().any(|(name, ..)| *name == Name::of(b"dblink_disconnect")) {
            links.retain(|(name, ..)| *name != Name::of(b"dblink_connect") && *name != Name::of(b"dblink_connect_u"));
            self.graph.does(function, &Behaviour::keeping_globals(), Via::Same);
        }
        for (name, how, via) in links {
            self.graph.runs(function, Node::Name(name, how), via);
        }
    }

    fn expression(&mut self, users: &[(Node, Via)], tree: Option<&[u8]>) {
        self.read_tree(users, tree);
    }

    /// A backend simplifies it once, at the first use of `owner`, and keeps the result.
    fn lasting_expression<const N: usize>(&mut self, owner: Node, callers: [Node; N], tree: Option<&[u8]>) {
        self.folding.add_lasting_tree(owner, tree.unwrap_or_default());
        self.expression(&callers.map(|caller| (caller, Via::Call)), tree);
    }

    /// Makes each of `users` run a stored expression or query. Returns the relations in it.
    fn read_tree(&mut self, users: &[(Node, Via)], tree: Option<&[u8]>) -> Vec<u32> {
        self.folding.add_tree(users.iter().map(|(user, _)| *user), tree.unwrap_or_default());
        let mut behaviour = if tree.is_some() { Behaviour::default() } else { Behaviour::unreadable() };
        let (mut used, mut relations, mut uses, mut calls) = (Vec::new(), Vec::new(), vec![Use::Mention], 0);
        tree::read(tree.unwrap_or_default(), |item| match item {
            Item::Call(function, rest) if function < FIRST_OID => {
                if let Some(name) = self.watched.get(&function) {
                    calls += 1;
                    let call = match calls <= MAX_WATCHED_CALLS {
                        true => call_behaviour(name, &tree::arguments(rest)),
                        false => Behaviour::unreadable(),
                    };
                    behaviour.include(&call, Via::Same);
                }
            }
            Item::Call(function, _) | Item::Function(function)
                if function >= FIRST_OID || self.watched.contains_key(&function) =>
            {
                used.push(Node::Function(function))
            }
            Item::Type(oid) if oid >= FIRST_OID => used.push(Node::Type(oid)),
            Item::Relation(relation) if self.relation_kinds.contains_key(&relation) => relations.push(relation),
            Item::Write(how) if !uses.contains(&how) => {
                uses.push(how);
                behaviour.include(&Behaviour::writing(), Via::Same);
            }
            Item::Notify => _ = behaviour.include(&call_behaviour(b"pg_notify", b""), Via::Same),
            // Unlike in a body, few strings with a dot are anything but a setting.
            Item::Text(text) => self.settings.add(&text, true),
            _ => {}
        });
        relations.sort_unstable();
        relations.dedup();
        used.extend(relations.iter().flat_map(|relation| uses.iter().map(|how| Node::Relation(*relation, *how))));
        used.sort_unstable();
        used.dedup();
        for &(user, via) in users {
            self.graph.does(user, &behaviour, via);
            used.iter().for_each(|node| self.graph.runs(user, *node, via));
        }
        relations
    }
}

/// Any statement may have values of a built-in type.
fn value_of(of_type: u32) -> Node {
    if of_type >= FIRST_OID { Node::Value(of_type) } else { Node::Name(Name::STATEMENT, Use::Call) }
}

/// What the lexer makes of a call of a built-in function.
fn call_behaviour(name: &[u8], arguments: &[u8]) -> Behaviour {
    Code::read(b"sql", &[b"SELECT ", name, b"(", arguments, b")"].concat()).behaviour
}

fn numbers(text: &[u8]) -> impl Iterator<Item = u32> {
    text.split(|byte| *byte == b' ').filter_map(number)
}
