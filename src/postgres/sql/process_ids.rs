//! Reads the calls that give or take a process id. It is a second pass, for the rare SQL that has any.

use std::ops::Range;

use super::token::Sink;
use super::token::Token::{self, Name, Number, Parameter, Symbol, Word};
use super::tokenizer::Tokenizer;
use super::{Dialect, is_among};

/// How many tokens are read in one message.
const MAX_TOKENS: usize = 100_000;
/// How many calls are read in one message.
const MAX_CALLS: usize = 64;
/// How many tokens the arguments of one call may have.
const MAX_ARGUMENT_TOKENS: usize = 128;

/// The words that may stand around a process id without changing it.
const CAST_WORDS: &str = "as bigint cast int int4 int8 integer numeric pg_catalog select text varchar";
/// The first words of the statements that evaluate their expressions when they run.
const QUERY_WORDS: &str = "delete insert merge select update values with";
/// The functions that take a process id and do not give it back.
const PID_FUNCTIONS: &str = "pg_blocking_pids pg_cancel_backend pg_safe_snapshot_blocking_pids pg_stat_get_activity \
    pg_terminate_backend";
const OTHER_WORDS: &str = "distinct from in is not pg_backend_pid pid set where";

/// What `pg_cancel_backend` or `pg_terminate_backend` does to a session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interrupt {
    Cancel,
    Terminate,
}

/// A call of one of those functions, whose process id is known before it runs.
#[derive(Debug, PartialEq)]
pub struct SignalCall {
    pub interrupt: Interrupt,
    pub pid: Pid,
    /// From its schema to its closing parenthesis.
    pub span: Range<usize>,
    /// The expression for the process id.
    pub argument: Range<usize>,
    pub has_timeout: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pid {
    Constant(i32),
    /// Counted from 0.
    Parameter(usize),
}

/// The calls that `sql` makes when it runs, in order.
pub fn signal_calls(sql: &[u8], dialect: Dialect) -> Vec<SignalCall> {
    let (lexemes, mut calls) = (lex(sql, dialect), Vec::<SignalCall>::new());
    // The statements in a `BEGIN ATOMIC` body look like any others, so nothing after a definition is read.
    let statements = lexemes.split(|it| it.token == Symbol(b';'));
    for statement in statements.take_while(|statement| !statement.iter().any(|it| it.token == Word(b"atomic"))) {
        if !statement.first().is_some_and(|first| first.token == Symbol(b'(') || first.is_among(QUERY_WORDS)) {
            continue;
        }
        for call in (0..statement.len()).filter_map(|index| signal_call(sql, statement, index)) {
            if calls.len() < MAX_CALLS && calls.last().is_none_or(|last| last.span.end <= call.span.start) {
                calls.push(call);
            }
        }
    }
    calls
}

/// Whether `sql` may return or store the value of `pg_backend_pid()`, and not only compare it or look it up.
pub fn reveals_backend_pid(sql: &[u8], dialect: Dialect) -> bool {
    let lexemes = lex(sql, dialect);
    let tokens: Vec<_> = lexemes.iter().map(|it| it.token.identifier().map_or(it.token, Word)).collect();
    // The depth of the `SET` list that is being read, in which `=` assigns.
    let (mut depth, mut assignments) = (0_usize, None);
    for (index, token) in tokens.iter().enumerate() {
        match token {
            Symbol(b'(') => depth += 1,
            Symbol(b')') => depth = depth.saturating_sub(1),
            Word(b"set") => assignments = Some(depth),
            Word(b"where") | Symbol(b';') if assignments >= Some(depth) => assignments = None,
            Word(b"pg_backend_pid") => {
                let (before, after) = tokens.split_at(index);
                if let [_, Symbol(b'('), Symbol(b')'), after @ ..] = after
                    && !is_consumed(before, after, assignments.and_then(|at| depth.checked_sub(at)))
                {
                    return true;
                }
            }
            _ => {}
        }
    }
    tokens.len() == MAX_TOKENS
}

/// Whether the call between `before` and `after` is an operand of a comparison, or the argument of a look-up.
/// `in_set` counts the parentheses between it and a `SET` list that it is in.
fn is_consumed(mut before: &[Token<'_>], mut after: &[Token<'_>], mut in_set: Option<usize>) -> bool {
    loop {
        (before, after) = match (before, after) {
            ([.., Word(b"in"), Symbol(b'(')], [Symbol(b')' | b','), ..]) => return true,
            ([.., Word(name), Symbol(b'(')], _) if is_among(name, PID_FUNCTIONS) => return true,
            ([before @ .., Word(b"pg_catalog"), Symbol(b'.')], after)
            | (before, [Symbol(b':'), Symbol(b':'), Word(_), after @ ..]) => (before, after),
            ([before @ .., Symbol(b'('), Word(b"select")], [Symbol(b')'), after @ ..])
            | ([before @ .., Word(b"cast"), Symbol(b'(')], [Word(b"as"), Word(_), Symbol(b')'), after @ ..]) => {
                in_set = in_set.and_then(|nesting| nesting.checked_sub(1));
                (before, after)
            }
            _ => return is_compared(before, after, in_set == Some(0)),
        };
    }
}

fn is_compared(before: &[Token<'_>], after: &[Token<'_>], is_in_set: bool) -> bool {
    match (before, after) {
        // These are a named argument, and shifts.
        ([.., Symbol(b'='), Symbol(b'>')] | [.., Symbol(b':'), Symbol(b'=')], _) => false,
        (_, [Symbol(b'<'), Symbol(b'<'), ..] | [Symbol(b'>'), Symbol(b'>'), ..]) => false,
        (_, [Symbol(b'=' | b'<' | b'>' | b'!') | Word(b"in" | b"is" | b"not"), ..]) => true,
        ([.., Symbol(b'<' | b'>' | b'!'), Symbol(b'=')] | [.., Symbol(b'<' | b'>')], _) => true,
        ([.., Symbol(b'=')], _) => !is_in_set,
        ([.., Word(b"distinct"), Word(b"from")], _) => true,
        _ => false,
    }
}

fn signal_call(sql: &[u8], statement: &[Lexeme], index: usize) -> Option<SignalCall> {
    let (before, [name, open, rest @ ..]) = statement.split_at_checked(index)? else { return None };
    let interrupt = match (name.token.identifier()?, open.token) {
        (b"pg_cancel_backend", Symbol(b'(')) => Interrupt::Cancel,
        (b"pg_terminate_backend", Symbol(b'(')) => Interrupt::Terminate,
        _ => return None,
    };
    let is_dot = |it: &Lexeme| it.token == Symbol(b'.');
    let first = match before {
        [.., dot, _, _] if is_dot(dot) && before.last().is_some_and(is_dot) => return None,
        [.., schema, dot] if is_dot(dot) => Some(schema).filter(|it| it.is_among("pg_catalog"))?,
        _ => name,
    };
    let (mut depth, mut start, mut from, mut arguments) = (0_usize, open.at + 1, 0, Vec::new());
    for (index, lexeme) in rest.iter().enumerate().take(MAX_ARGUMENT_TOKENS) {
        match lexeme.token {
            Symbol(b',' | b')') if depth == 0 => {
                arguments.push((rest.get(from..index)?, start..lexeme.at));
                (start, from) = (lexeme.at + 1, index + 1);
                if lexeme.token == Symbol(b')') {
                    let (tokens, argument) = pid_argument(&arguments)?;
                    let (span, has_timeout) = (first.start(sql)?..start, arguments.len() > 1);
                    return Some(SignalCall { interrupt, pid: pid_in(tokens)?, span, argument, has_timeout });
                }
            }
            Symbol(b'(' | b'[') => depth += 1,
            Symbol(b')' | b']') => depth = depth.checked_sub(1)?,
            _ => {}
        }
    }
    None
}

type Argument<'a> = (&'a [Lexeme], Range<usize>);

/// The argument that is named `pid`, or else the first.
fn pid_argument<'a>(arguments: &[Argument<'a>]) -> Option<Argument<'a>> {
    let named = arguments.iter().find_map(|(tokens, span)| match tokens {
        [name, one, two, value @ ..] if name.is_among("pid") => {
            let is_arrow =
                matches!([one.token, two.token], [Symbol(b'='), Symbol(b'>')] | [Symbol(b':'), Symbol(b'=')]);
            is_arrow.then_some((value, two.at + 1..span.end))
        }
        _ => None,
    });
    named.or_else(|| arguments.first().cloned())
}

/// The value of an expression that is one constant or parameter, with any casts.
fn pid_in(tokens: &[Lexeme]) -> Option<Pid> {
    let is_cast = |it: &&Lexeme| matches!(it.token, Symbol(b'(' | b')' | b':' | b'.')) || it.is_among(CAST_WORDS);
    let mut values = tokens.iter().filter(|it| !is_cast(it));
    match (values.next()?, values.next()) {
        (Lexeme { token: Parameter(number), .. }, None) => Some(Pid::Parameter(number.checked_sub(1)? as usize)),
        (value, None) => value.integer.map(Pid::Constant),
        _ => None,
    }
}

/// The integer that the server would read in `text`.
pub fn integer(text: &[u8]) -> Option<i32> {
    str::from_utf8(text.trim_ascii()).ok()?.parse().ok()
}

/// A token that borrows nothing: words that do not matter here, and strings, have lost their text.
struct Lexeme {
    token: Token<'static>,
    /// The value of a number or a string.
    integer: Option<i32>,
    /// The offset of a symbol, and of the byte after a word.
    at: usize,
}

impl Lexeme {
    fn is_among(&self, words: &str) -> bool {
        self.token.identifier().is_some_and(|word| is_among(word, words))
    }

    /// Where an identifier starts, unless it is written with escapes.
    fn start(&self, sql: &[u8]) -> Option<usize> {
        let (name, before) = (self.token.identifier()?, sql.get(..self.at)?);
        let quotes = if before.ends_with(b"\"") { 1 } else { 0 };
        let start = self.at.checked_sub(name.len() + 2 * quotes)?;
        let (ahead, text) = before.split_at_checked(start)?;
        (text.get(quotes..quotes + name.len())?.eq_ignore_ascii_case(name) && !ahead.ends_with(b"&")).then_some(start)
    }
}

struct Lexer<'a> {
    sql: &'a [u8],
    at: usize,
    lexemes: Vec<Lexeme>,
}

/// The tokenizer tells no offsets, so it is given one byte at a time.
fn lex(sql: &[u8], dialect: Dialect) -> Vec<Lexeme> {
    let mut tokenizer = Tokenizer::new(dialect, Lexer { sql, at: 0, lexemes: Vec::new() });
    for byte in sql.chunks(1) {
        tokenizer.feed(byte);
        tokenizer.sink().at += 1;
    }
    tokenizer.finish();
    std::mem::take(&mut tokenizer.sink().lexemes)
}

impl Sink for Lexer<'_> {
    fn token(&mut self, token: Token<'_>) {
        let known = |word: &[u8]| {
            let lists = [CAST_WORDS, QUERY_WORDS, PID_FUNCTIONS, OTHER_WORDS, "atomic"];
            lists.into_iter().flat_map(|list| list.split(' ')).map(str::as_bytes).find(|known| *known == word)
        };
        let digits = || self.sql.get(..self.at)?.rsplit(|byte| !matches!(byte, b'0'..=b'9' | b'.')).next();
        let (token, integer) = match token {
            Word(word) => (Word(known(word).unwrap_or_default()), None),
            Name(name) => (Name(known(name).unwrap_or_default()), None),
            Token::String(value) => (Token::String(None), value.and_then(integer)),
            Number => (Number, digits().and_then(integer)),
            Parameter(number) => (Parameter(number), None),
            Symbol(symbol) => (Symbol(symbol), None),
        };
        if self.lexemes.len() < MAX_TOKENS {
            self.lexemes.push(Lexeme { token, integer, at: self.at });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn calls(sql: &str) -> Vec<(&str, &str, Pid)> {
        let calls = signal_calls(sql.as_bytes(), Dialect::default());
        calls.into_iter().map(|call| (&sql[call.span], &sql[call.argument], call.pid)).collect()
    }

    #[test]
    fn a_call_is_found_however_it_is_spelled() {
        for (call, argument, pid) in [
            ("pg_cancel_backend(7)", "7", Pid::Constant(7)),
            ("PG_Catalog . \"pg_cancel_backend\" /* ( */ ( ' 7'::int4 )", " ' 7'::int4 ", Pid::Constant(7)),
            ("\"pg_catalog\".PG_CANCEL_BACKEND(CAST((E'7') AS integer))", "CAST((E'7') AS integer)", Pid::Constant(7)),
            ("pg_terminate_backend($2::bigint::int, f(1, 2))", "$2::bigint::int", Pid::Parameter(1)),
            ("pg_terminate_backend(timeout => 5, pid := 7 -- )\n)", " 7 -- )\n", Pid::Constant(7)),
        ] {
            assert_eq!(calls(&format!("BEGIN; SELECT 'é', {call}AS done")), [(call, argument, pid)]);
        }
    }

    #[test]
    fn what_is_not_run_or_not_known_is_no_call() {
        for sql in [
            "SELECT 'pg_cancel_backend(7)' -- pg_cancel_backend(7)",
            "SELECT mine.pg_cancel_backend(7), db.pg_catalog.pg_cancel_backend(7), U&\"pg_cancel_backend\"(7)",
            "SELECT pg_cancel_backend(pid), pg_cancel_backend(7 + 1), pg_cancel_backend(-7), pg_cancel_backend(1.7)",
            "SELECT pg_cancel_backend(), pg_cancel_backend($0), pg_cancel_backend(7e1), pg_cancel_backend(7",
            "CREATE VIEW v AS SELECT pg_cancel_backend(7); PREPARE p AS SELECT pg_cancel_backend(7)",
            "CREATE PROCEDURE p() BEGIN ATOMIC SELECT 1; SELECT pg_cancel_backend(7); END",
        ] {
            assert_eq!(calls(sql), [], "{sql}");
        }
    }

    #[test]
    fn a_backends_id_is_revealed_unless_it_is_only_compared_or_looked_up() {
        let reveals =
            |sql: &str| reveals_backend_pid(sql.replace('#', "pg_backend_pid()").as_bytes(), Dialect::default());
        for sql in [
            "SELECT #",
            "SELECT * FROM pg_catalog.#",
            "SELECT #::text, 1 WHERE pid = #",
            "SELECT f(pid => #), 1",
            "INSERT INTO t VALUES (#)",
            "UPDATE t SET pid = (SELECT #)",
            &format!("SELECT {}#", "pg_catalog.".repeat(40_000)),
            &format!("SELECT {}#", "1, ".repeat(MAX_TOKENS)),
            "UPDATE t SET a = (SELECT 1 WHERE true), pid = # WHERE id = 1",
        ] {
            assert!(reveals(sql), "{sql}");
        }
        for sql in [
            "SELECT 1 WHERE pid = # OR pid<>pg_catalog.# OR pid != # OR #::text = '1' OR pid NOT IN (#)",
            "SELECT pid IS DISTINCT FROM #, # IN (1, 2), pg_blocking_pids(#), pg_backend_pid",
            "UPDATE t SET n = 1 WHERE pid = (SELECT #) OR CAST(# AS text) = $1 OR #::int8::text = $1",
            "UPDATE t SET is_mine = (pid = #), n = (SELECT 1 FROM u WHERE pid = #)",
            "SET work_mem = '1MB'; SELECT pid = #",
        ] {
            assert!(!reveals(sql), "{sql}");
        }
    }
}
