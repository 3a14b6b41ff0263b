//! A statement that a client has prepared through the protocol.

use std::sync::{Arc, OnceLock};

use ring::digest::{Context, SHA256};

use super::parse_context::ParseContext;
use super::size::{ALLOCATION, facts_size};
use crate::postgres::sql::{Dialect, Facts};
use crate::postgres::wire::Reader;
use crate::postgres::wire::frontend::NO_TYPES;

#[derive(Clone, Debug)]
pub struct Statement {
    pub name: Box<[u8]>,
    pub facts: Facts,
    /// How its text was read, to find those facts.
    pub dialect: Dialect,
    /// `None` if it is too large to keep.
    pub sql: Option<Box<[u8]>>,
    /// The parameter types that the client declared, as in its Parse.
    pub types: Box<[u8]>,
    /// It goes by the client's own name on the server, and so never leaves that connection.
    pub verbatim: bool,
    /// For a named statement that may be parsed again on another connection.
    pub context: Option<ParseContext>,
    /// Known once the server has described it.
    pub shape: OnceLock<Shape>,
}

/// What a client may rely on for as long as a statement lives.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shape {
    /// The parameter types that the server settled on.
    pub types: Box<[u8]>,
    /// Of the text, the parameter types and the result columns. Statements that agree in it are
    /// the same statement, whoever prepared them.
    pub digest: [u8; 16],
    has_rows: bool,
}

impl Statement {
    pub fn new(
        name: &[u8],
        sql: Option<&[u8]>,
        types: &[u8],
        (facts, dialect): (Facts, Dialect),
        verbatim: bool,
    ) -> Self {
        Self {
            name: name.into(),
            facts,
            dialect,
            sql: sql.map(Box::from),
            types: types.into(),
            verbatim,
            context: None,
            shape: OnceLock::new(),
        }
    }

    /// A statement that is known, without asking a server, to have no parameters and no result.
    pub fn local(name: &[u8], sql: &[u8], reading: (Facts, Dialect)) -> Self {
        Self { shape: Shape::new(sql, NO_TYPES, &[]).into(), ..Self::new(name, Some(sql), NO_TYPES, reading, false) }
    }

    /// Whether it is empty, a transaction statement or a cleanup, which riprap can describe and run itself.
    pub fn is_local(&self) -> bool {
        let flow = self.facts.flow;
        (flow.delimits || !flow.acts || self.facts.is_cleanup_without_rows())
            && *self.types == *NO_TYPES
            && self.shape.get().is_none_or(|shape| *shape.types == *NO_TYPES && !shape.has_rows)
    }

    /// The types to parse it with again: those that the server settled on, once known.
    pub fn parameter_types(&self) -> &[u8] {
        self.shape.get().map_or(&self.types, |shape| &shape.types)
    }

    /// Statements with one digest share a copy on a server if they agree in this too. The server may analyse the copy
    /// again at any time, so it includes the fingerprint of the `parser` settings that are in force.
    #[inline]
    pub fn sharing_key(&self, parser: u64) -> u64 {
        self.context.as_ref().map_or(0, ParseContext::key) ^ parser.rotate_left(1)
    }

    pub fn has_text(&self, sql: &[u8], types: &[u8]) -> bool {
        self.sql.as_deref() == Some(sql) && *self.types == *types
    }

    /// How much the client sent for it.
    #[inline]
    pub fn text_size(&self) -> usize {
        self.sql.as_ref().map_or(0, |sql| sql.len()) + self.types.len()
    }

    /// The memory that it holds, with its place among its client's statements.
    #[inline]
    pub fn size(&self) -> usize {
        let shape = self.shape.get().map_or(0, |shape| shape.types.len());
        let context = self.context.as_ref().map_or(0, ParseContext::size);
        let fixed = size_of::<Self>() + 8 * ALLOCATION;
        fixed + 2 * self.name.len() + self.text_size() + shape + context + facts_size(&self.facts)
    }

    /// Its shape, going by the bodies of a ParameterDescription and a RowDescription.
    pub fn described(&self, types: &[u8], columns: &[u8]) -> Shape {
        Shape::new(self.sql.as_deref().unwrap_or_default(), types, columns)
    }
}

/// Those of the parameter `types` of a Parse that are not built in.
pub fn user_types(types: &[u8]) -> impl Iterator<Item = u32> {
    const FIRST_USER_OID: u32 = 16384;
    let oids = types.get(2..).unwrap_or_default().as_chunks().0.iter().copied().map(u32::from_be_bytes);
    oids.filter(|oid| *oid >= FIRST_USER_OID)
}

/// The same facts, for SQL that may also do what riprap cannot see.
pub fn unreadable(mut facts: Facts) -> Facts {
    Arc::make_mut(facts.effects.get_or_insert_default()).runs_unreadable = true;
    facts.may_write = true;
    facts
}

impl Shape {
    fn new(sql: &[u8], types: &[u8], columns: &[u8]) -> Self {
        let mut hash = Context::new(&SHA256);
        [sql, b"\0", types].iter().for_each(|part| hash.update(part));
        // The server compares names, types and modifiers, and not which table a column comes from.
        let mut rest = Reader(columns.get(2..).unwrap_or_default());
        while let (Some(name), Some(_table), Some(data_type), Some(_format)) =
            (rest.string(), rest.bytes(6), rest.bytes(10), rest.bytes(2))
        {
            [name, b"\0", data_type].iter().for_each(|part| hash.update(part));
        }
        let digest = hash.finish().as_ref().first_chunk().copied().unwrap_or_default();
        Self { types: types.into(), digest, has_rows: !columns.is_empty() }
    }
}
