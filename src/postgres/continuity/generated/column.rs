//! A column of a statement's target, and whether riprap may keep the values of its default.

use super::edits::sql;
use super::redrawn::SequenceId;
use super::tokens::Token;
use crate::postgres::sql::{Dialect, compact};
use crate::postgres::wire::backend::Row;
use crate::postgres::wire::number;

const CLOCKS: &str = "now current_timestamp localtimestamp current_date current_time localtime transaction_timestamp \
    statement_timestamp clock_timestamp";
const UUIDS: &str = "gen_random_uuid uuid_generate_v4 uuidv4 uuidv7";
/// The words of casts and of `AT TIME ZONE`, which give the same value in another form.
const CONVERSIONS: &str = "at time zone timezone timestamp with without date text character varying bpchar uuid \
    smallint integer bigint numeric regclass";

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sequence {
    pub id: SequenceId,
    pub increment: i64,
    /// Each backend takes several values at a time.
    pub is_cached: bool,
    /// An unlogged sequence starts again after any crash.
    pub is_logged: bool,
    /// The client may call `nextval`. An identity column needs no such right.
    pub may_draw: bool,
}

/// A default whose only effect is its value, and of which any value that it once gave is as good as a new one.
#[derive(Clone, Debug, PartialEq)]
pub struct Generator {
    pub expression: Vec<u8>,
    /// `None` for the current time or a random UUID.
    pub sequence: Option<Sequence>,
}

#[derive(Clone, Debug)]
pub struct Column {
    pub name: Vec<u8>,
    pub relation: u32,
    pub type_oid: u32,
    /// As SQL.
    pub type_name: Vec<u8>,
    pub generator: Option<Generator>,
    /// A unique index covers it alone.
    pub is_unique: bool,
}

impl Column {
    /// The query for the columns of the relation whose OID `target` selects.
    pub fn query(target: &[u8]) -> Vec<u8> {
        let columns = compact(include_str!("columns.sql")).replace(" = ", " OPERATOR(pg_catalog.=) ");
        sql!("WITH target (oid) AS MATERIALIZED (", target, " LIMIT 1) ", columns)
    }

    /// Reads a row of [`Self::query`].
    pub fn read(row: Row, dialect: Dialect) -> Option<Self> {
        let [
            name,
            relation,
            type_oid,
            type_name,
            default,
            is_unique,
            database,
            oid,
            increment,
            cache,
            may_draw,
            is_logged,
        ] = row.try_into().ok()?;
        let is_true = |value: Option<Vec<u8>>| value.is_some_and(|value| value == b"t");
        let sequence = || {
            Some(Sequence {
                id: SequenceId::new(number(&database?)?, number(&oid?)?),
                increment: number(&increment?)?,
                is_cached: cache? != b"1",
                is_logged: is_true(is_logged),
                may_draw: is_true(may_draw),
            })
        };
        Some(Self {
            name: name?,
            relation: number(&relation?)?,
            type_oid: number(&type_oid?)?,
            type_name: type_name?,
            generator: default.and_then(|default| Generator::of(default, sequence(), dialect)),
            is_unique: is_true(is_unique),
        })
    }
}

impl Generator {
    /// `expression` is a default as the server prints it, and `sequence` is one that it depends on.
    fn of(expression: Vec<u8>, sequence: Option<Sequence>, dialect: Dialect) -> Option<Self> {
        let tokens = Token::all(&expression, dialect)?;
        let is_schema = |index: usize| tokens.get(index + 1).is_some_and(|next| next.is("."));
        let mut calls = tokens.iter().enumerate().filter(|(index, token)| {
            !(token.is_constant() || token.is("( ) : . ,") || token.names(CONVERSIONS) || is_schema(*index))
        });
        let sequence = match (calls.next()?.1, calls.next()) {
            (call, None) if call.names("nextval") => Some(sequence?),
            (call, None) if call.names(CLOCKS) || call.names(UUIDS) => None,
            _ => return None,
        };
        Some(Self { expression, sequence })
    }
}
