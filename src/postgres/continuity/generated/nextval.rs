//! A query that does nothing but draw from a sequence: `SELECT nextval(…)`, perhaps `FROM generate_series(…)`.

use super::edits::{Edits, sql};
use super::kept::Kept;
use super::tokens::{Token, take, take_group, take_name};

/// With constants, these make an argument that can be evaluated twice.
const HARMLESS_WORDS: &str = "cast as regclass text varchar int integer bigint pg_catalog pg_get_serial_sequence";

pub struct Nextval {
    argument: Vec<u8>,
    /// Empty if there is no `FROM`.
    from: Vec<u8>,
    call_start: usize,
    call_end: usize,
    has_alias: bool,
}

impl Nextval {
    pub fn parse(mut tokens: &[Token], sql: &[u8]) -> Option<Self> {
        let call_start = take(&mut tokens, "select")?.first()?.end();
        let (open, call_end) = take_call(&mut tokens, b"nextval")?;
        let has_alias = match tokens {
            [keyword, _, rest @ ..] if keyword.is("as") => Some(rest),
            [alias, rest @ ..] if alias.identifier().is_some() && !alias.is("from isnull notnull") => Some(rest),
            _ => None,
        };
        tokens = has_alias.unwrap_or(tokens);
        let from = match take(&mut tokens, "from") {
            Some(from) => sql.get(from.first()?.start()..take_call(&mut tokens, b"generate_series")?.1)?,
            None => &[],
        };
        let argument = sql.get(open..call_end)?.to_vec();
        tokens.is_empty().then(|| Self {
            argument,
            from: from.to_vec(),
            call_start,
            call_end,
            has_alias: has_alias.is_some(),
        })
    }

    /// An expression for the sequence's OID.
    pub fn relation(&self) -> Vec<u8> {
        sql!(self.argument, "::pg_catalog.regclass::pg_catalog.oid")
    }

    /// A query for the sequence's OID, which uses every parameter that the client's does.
    pub fn relation_query(&self) -> Vec<u8> {
        sql!("SELECT ", self.relation(), " ", self.from)
    }

    /// The call stays, for its parameters and for the rows that the client has not seen.
    pub fn rewrite(&self, kept: &Kept, edits: &mut Edits) {
        edits.insert(self.call_start, sql!(" COALESCE(", kept.value_by_row_number(), ","));
        edits.insert(self.call_end, sql!(if self.has_alias { ")" } else { ") AS \"nextval\"" }));
    }
}

/// Takes a call of `function` with harmless arguments. Returns where its parentheses start and end.
fn take_call(tokens: &mut &[Token], function: &[u8]) -> Option<(usize, usize)> {
    let name = take_name(tokens)?;
    let open = tokens.first()?.start();
    let (arguments, close) = take_group(tokens)?;
    let is_harmless = |token: &Token| token.is_constant() || token.is("( ) : . ,") || token.names(HARMLESS_WORDS);
    let is_function = name == [function] || name == [b"pg_catalog", function];
    (is_function && arguments.iter().all(is_harmless)).then_some((open, close.end()))
}
