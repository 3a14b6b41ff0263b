//! The fast path: recognises a plain query, write, `BEGIN` or `COMMIT` at a fraction of the scanner's cost.
//! Anything that might have an effect on the session is left to the scanner.

use std::mem::take;

use memchr::memchr;

use super::calls::{Evaluation, Function};
use super::context::{Context, Meaning, Position};
use super::index::Named;
use super::tokenizer::{is_space, is_word};
use super::uses::uses_of;
use super::{Begin, Dialect, Draws, Facts, Flow, Index, Kind, Name, PinOn, Use};

/// The server would truncate a longer name.
const MAX_WORD: usize = 64;

/// Maps word bytes to lower case and other bytes to 0. It is a table because most bytes are in words.
const FOLDED: [u8; 256] = {
    let (mut table, mut byte) = ([0; 256], 0);
    while byte < table.len() {
        if is_word(byte as u8) {
            table[byte] = (byte as u8).to_ascii_lowercase();
        }
        byte += 1;
    }
    table
};

/// The same facts as the scanner's, or `None`.
pub fn skim(sql: &[u8], dialect: Dialect, pin_on: &PinOn, index: Option<&Index>) -> Option<Facts> {
    if dialect != Dialect::default() {
        return None;
    }
    let mut buffer = [0; MAX_WORD];
    let (first, mut rest) = split_word(skip_space(sql)?, &mut buffer)?;
    let (kind, context) = match first {
        b"select" => (Kind::Read, Context::after(&[b"select"])),
        b"update" => (Kind::Write, Context::after(&[b"update"])),
        b"delete" => (Kind::Write, Context::after(&[b"delete"])),
        b"insert" => {
            rest = split_word(rest.trim_ascii_start(), &mut buffer).filter(|(word, _)| *word == b"into")?.1;
            (Kind::Write, Context::after(&[b"insert", b"into"]))
        }
        b"begin" if is_end(rest) => return Some(lone(Kind::Begin(Begin::default()))),
        b"commit" | b"end" if is_end(rest) => return Some(lone(Kind::Commit { chain: false })),
        _ => return None,
    };
    let Some(index) = index else {
        return walk(rest, pin_on, &mut NoLookups).map(|()| lone(kind));
    };
    if index.has_operators() || index.affects_every_statement() {
        return None;
    }
    let mut lookups =
        Lookups { index, context, is_after_dot: false, facts: lone(kind), target: None, inserted: Draws::Nothing };
    walk(rest, pin_on, &mut lookups)?;
    Some(Facts { draws: lookups.facts.draws.max(lookups.inserted), ..lookups.facts })
}

fn lone(kind: Kind) -> Facts {
    Facts { first: kind, statements: 1, flow: Flow::of(kind), may_write: kind == Kind::Write, ..Facts::default() }
}

fn is_end(sql: &[u8]) -> bool {
    matches!(sql.trim_ascii(), b"" | b";")
}

/// Passes the tokens of the rest of a statement to `visitor`.
#[inline(never)]
fn walk(mut rest: &[u8], pin_on: &PinOn, visitor: &mut impl Visitor) -> Option<()> {
    let mut buffer = [0; MAX_WORD];
    let is_watched = |name: &[u8]| Function::named(name, Evaluation::Now, pin_on).is_some();
    let is_plain = |name: &[u8]| !matches!(name, b"into" | b"pg_settings") && !is_watched(name);
    loop {
        rest = match rest {
            [] => return Some(()),
            [b' ' | b'\t'..=b'\r', after @ ..] => after,
            [b';', after @ ..] if after.iter().all(|byte| is_space(*byte)) => return Some(()),
            [b'0'..=b'9', after @ ..] => {
                visitor.symbol(0);
                after.split_at(after.iter().take_while(|byte| matches!(byte, b'0'..=b'9' | b'.')).count()).1
            }
            [b'$', b'0'..=b'9', after @ ..] => {
                visitor.symbol(0);
                after.split_at(after.iter().take_while(|byte| byte.is_ascii_digit()).count()).1
            }
            [b';' | b'$', ..] | [b'-', b'-', ..] | [b'&', b'\'' | b'"', ..] => return None,
            // A doubled quote reads as two strings, which gives the same result.
            [b'\'', after @ ..] => {
                visitor.symbol(0);
                after.get(memchr(b'\'', after)? + 1..)?
            }
            [b'"', after @ ..] => {
                let (name, after) = after.split_at(after.iter().position(|byte| *byte == b'"')?);
                let after =
                    after.get(1..).filter(|it| name.len() < MAX_WORD && is_plain(name) && !it.starts_with(b"\""))?;
                visitor.name(name, after)?;
                after
            }
            [b'/', b'*', after @ ..] => skip_comment(after)?,
            [first, ..] if FOLDED[usize::from(*first)] != 0 => {
                let (word, after) = split_word(rest, &mut buffer)?;
                // A word directly before a quote may be the prefix of another kind of string.
                if !is_plain(word) || after.starts_with(b"'") {
                    return None;
                }
                visitor.word(word, after)?;
                after
            }
            [symbol, after @ ..] => {
                visitor.symbol(*symbol);
                after
            }
        };
    }
}

/// A method that returns `None` leaves the statement to the scanner. `after` is the SQL that follows the token.
trait Visitor {
    fn word(&mut self, _word: &[u8], _after: &[u8]) -> Option<()> {
        Some(())
    }

    /// A quoted name.
    fn name(&mut self, _name: &[u8], _after: &[u8]) -> Option<()> {
        Some(())
    }

    /// `symbol` is 0 for a constant.
    fn symbol(&mut self, _symbol: u8) {}
}

struct NoLookups;

impl Visitor for NoLookups {}

/// Looks names up, and gives up on any that needs more than [`Facts`] can hold without an allocation.
struct Lookups<'a> {
    index: &'a Index,
    context: Context,
    is_after_dot: bool,
    facts: Facts,
    /// The relation of an insert.
    target: Option<Named<'a>>,
    inserted: Draws,
}

impl Visitor for Lookups<'_> {
    #[inline(always)]
    fn word(&mut self, word: &[u8], after: &[u8]) -> Option<()> {
        let is_name = take(&mut self.is_after_dot);
        match if is_name { Meaning::Name(self.context.name()) } else { self.context.word(word) } {
            Meaning::Name(position) => self.look_up(word, position, after),
            Meaning::Keyword => Some(()),
            meaning => self.keyword(meaning),
        }
    }

    #[inline(always)]
    fn name(&mut self, name: &[u8], after: &[u8]) -> Option<()> {
        self.is_after_dot = false;
        let position = self.context.name();
        self.look_up(name, position, after)
    }

    #[inline(always)]
    fn symbol(&mut self, symbol: u8) {
        self.context.symbol(symbol);
        self.is_after_dot = symbol == b'.';
    }
}

impl<'a> Lookups<'a> {
    #[inline(always)]
    fn look_up(&mut self, name: &[u8], position: Position, after: &[u8]) -> Option<()> {
        let is_in_expression = matches!(position, Position::Plain | Position::Field | Position::Label);
        let next = skip_space(after)?.first().copied().unwrap_or(0);
        if is_in_expression && next != b'(' && !self.index.may_be_mentioned(name.len()) {
            return Some(());
        }
        let name = Name::of(name);
        match self.index.get(name) {
            Some(named) if named.is_harmless() && matches!(position, Position::Source | Position::Plain) => Some(()),
            named => self.unusual_name(name, named, position, next),
        }
    }

    #[inline(never)]
    fn unusual_name(&mut self, name: Name, named: Option<Named<'a>>, position: Position, next: u8) -> Option<()> {
        let (uses, must_exist) = uses_of(position, next);
        if matches!(position, Position::Query | Position::Table) {
            return None;
        }
        let Some(named) = named else {
            return (!must_exist && !name.is_non_ascii()).then_some(());
        };
        for &how in uses {
            self.report(named, how)?;
            if how == Use::Insert {
                (self.target, self.inserted) = (Some(named), named.behaviour(how).draws());
            }
        }
        Some(())
    }

    fn keyword(&mut self, meaning: Meaning) -> Option<()> {
        match (meaning, self.target) {
            (Meaning::Returning, _) => self.inserted = Draws::Nothing,
            (Meaning::Upsert, Some(target)) => self.report(target, Use::Update)?,
            _ => return None,
        }
        Some(())
    }

    fn report(&mut self, named: Named<'_>, how: Use) -> Option<()> {
        let behaviour = named.behaviour(how);
        behaviour.is_inline().then(|| behaviour.report_inline(&mut self.facts))
    }
}

/// Skips comments too.
#[inline(always)]
fn skip_space(mut sql: &[u8]) -> Option<&[u8]> {
    loop {
        sql = match sql {
            [b' ' | b'\t'..=b'\r', after @ ..] => after,
            [b'/', b'*', after @ ..] => skip_comment(after)?,
            _ => return Some(sql),
        };
    }
}

/// What follows the end of a comment, unless the comment may hold another.
fn skip_comment(sql: &[u8]) -> Option<&[u8]> {
    let (comment, after) = sql.split_at(memchr(b'*', sql)?);
    after.strip_prefix(b"*/").filter(|_| !comment.ends_with(b"/"))
}

/// The word at the start of `sql`, folded into `buffer`, and what follows it.
#[inline(always)]
fn split_word<'a, 'b>(sql: &'a [u8], buffer: &'b mut [u8; MAX_WORD]) -> Option<(&'b [u8], &'a [u8])> {
    let mut length = 0;
    for (slot, byte) in buffer.iter_mut().zip(sql) {
        *slot = FOLDED[usize::from(*byte)];
        if *slot == 0 {
            break;
        }
        length += 1;
    }
    (length < MAX_WORD).then(|| (&buffer[..length], &sql[length..]))
}
