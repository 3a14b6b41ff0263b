//! Reports what a statement's names may do, or collects the names while a catalog is being built.

use std::mem::take;
use std::sync::Arc;

use smallvec::SmallVec;

use super::calls::Evaluation;
use super::context::{Context, Meaning, Position};
use super::findings::{Findings, Place};
use super::references::implied_operators;
use super::token::Text;
use super::token::Token::{self, Symbol, Word};
use super::{Draws, Index, Name, Use};

/// How many names of `WITH` queries are kept. Later ones count as unseen.
const MAX_QUERIES: usize = 256;
/// The server allows no longer operator.
const MAX_OPERATOR: usize = 63;

/// Where the lexer learns what a name does.
#[derive(Clone, Default)]
pub enum Names {
    /// Nowhere: no name does anything.
    #[default]
    Ignored,
    Indexed(Arc<Index>),
    /// It is reading the server's own code, and leaves the names to its caller.
    Collected,
}

impl Names {
    /// Reports one use. Returns what it draws.
    pub fn report(&self, name: Name, how: Use, found: &mut Findings) -> Draws {
        match self {
            Self::Ignored => {}
            Self::Collected => found.link(name, how),
            Self::Indexed(index) => {
                if let Some(named) = index.get_or_guess(name).filter(|named| !named.is_harmless()) {
                    named.behaviour(how).report(found);
                    return named.behaviour(how).draws();
                }
            }
        }
        Draws::Nothing
    }

    pub fn index(&self) -> Option<&Index> {
        match self {
            Self::Indexed(index) => Some(index),
            _ => None,
        }
    }

    fn lacks(&self, name: Name) -> bool {
        !name.is_constant() && self.index().is_some_and(|index| index.get(name).is_none())
    }
}

/// How a name is used, given the token after it, and whether the database must then have such a name.
#[inline(always)]
pub fn uses_of(position: Position, next: u8) -> (&'static [Use], bool) {
    match (position, next) {
        (Position::Field, b'.') => (&[Use::Field], false),
        (_, b'.') => (&[], false),
        (Position::Insert, _) => (&[Use::Insert], true),
        // Keywords such as `WITH` and `TRUNCATE` have other uses, so the position may be a mistake.
        (Position::Label | Position::Query | Position::Update | Position::Delete | Position::Rebuild, b'(') => {
            (&[Use::Call], false)
        }
        (Position::Update, _) => (&[Use::Update], true),
        (Position::Delete, _) => (&[Use::Delete], true),
        (Position::Merge, _) => (&Use::WRITES, true),
        (Position::Rebuild, _) => (&[Use::Rebuild], true),
        (Position::Plain | Position::Field | Position::Source, b'(') => (&[Use::Call], true),
        (Position::Source | Position::Table, _) => (&[Use::Mention], true),
        (Position::Field, _) => (&[Use::Field], false),
        (Position::Plain | Position::Label | Position::Query, _) => (&[Use::Mention], false),
    }
}

#[derive(Default)]
pub struct Uses {
    context: Context,
    /// The position of `text`, the last token, if that is a name.
    pending: Option<Position>,
    text: Text,
    /// The relation that was last written, copied or defined.
    target: Option<Name>,
    /// What the last insert draws. A `RETURNING` may still follow.
    inserted: Draws,
    queries: SmallVec<[Name; 8]>,
    operator: Text,
}

impl Uses {
    /// Reports the last name, now that the token after it is known.
    pub fn resolve(&mut self, next: Token<'_>, evaluation: Evaluation, names: &Names, found: &mut Findings) {
        let Some(position) = self.pending.take() else {
            return;
        };
        let next = if let Symbol(symbol) = next { symbol } else { 0 };
        let (uses, must_exist) = uses_of(position, next);
        let text = self.text.prefix();
        let name = if found.place == Place::Request { Name::of(text) } else { Name::in_dynamic_sql(text) };
        if position == Position::Query && self.queries.len() < MAX_QUERIES {
            self.queries.push(name);
        }
        let is_unseen = must_exist && names.lacks(name) && !self.queries.contains(&name);
        if evaluation.is_stored() {
            return self.resolve_stored(name, position, uses, is_unseen, names, found);
        }
        // PL/pgSQL has writes that start no statement, as after `RETURN QUERY`.
        found.facts.may_write |= found.place == Place::Block && uses.iter().any(|how| Use::WRITES.contains(how));
        if is_unseen {
            found.unseen(text, uses == [Use::Call]);
        }
        // The function may be a built-in one, which the catalog does not describe.
        if name == Name::ANY && must_exist && uses == [Use::Call] {
            found.unreadable();
        }
        if !uses.is_empty() && (position == Position::Insert || position == Position::Table && self.target.is_none()) {
            self.target = Some(name);
        }
        uses.iter().for_each(|how| self.report(name, *how, names, found));
    }

    /// A definition can attach an object's code to another object in too many ways to tell them apart.
    fn resolve_stored(
        &mut self,
        name: Name,
        position: Position,
        uses: &[Use],
        is_unseen: bool,
        names: &Names,
        found: &mut Findings,
    ) {
        if uses.is_empty() {
            return;
        }
        names.report(name, Use::Any, found);
        if position == Position::Table {
            self.target.get_or_insert(name);
        }
        // A new table will be unseen when it is first used, but nothing else would reveal a known table's new sequence.
        let known = self.target.zip(names.index()).and_then(|(table, index)| index.get(table));
        let drew_nothing = known.is_some_and(|table| table.behaviour(Use::Insert).draws() != Draws::HiddenValue);
        if (is_unseen && uses == [Use::Call]) || (drew_nothing && adds_sequence(self.text.prefix())) {
            found.effects().defines_code = true;
        }
    }

    fn report(&mut self, name: Name, how: Use, names: &Names, found: &mut Findings) {
        let draws = names.report(name, how, found);
        if how == Use::Insert {
            found.draw(std::mem::replace(&mut self.inserted, draws));
        }
    }

    pub fn push(&mut self, token: Token<'_>, names: &Names, found: &mut Findings) {
        if names.index().is_none_or(Index::has_operators) {
            self.operators(token, names, found);
        }
        let meaning = match token {
            Word(word) => self.context.word(word),
            Token::Name(_) => Meaning::Name(self.context.name()),
            Symbol(symbol) => return self.context.symbol(symbol),
            _ => return self.context.symbol(0),
        };
        match (meaning, self.target) {
            (Meaning::Name(position), _) => {
                self.pending = Some(position);
                self.text.clear();
                self.text.extend(token.identifier().unwrap_or_default());
            }
            (Meaning::Returning, _) => self.inserted = Draws::Nothing,
            (Meaning::Upsert, Some(target)) => self.report(target, Use::Update, names, found),
            (Meaning::CopyFrom, Some(target)) => self.report(target, Use::Insert, names, found),
            (Meaning::SetDefault, _) => found.draw(Draws::Value),
            _ => {}
        }
    }

    fn operators(&mut self, token: Token<'_>, names: &Names, found: &mut Findings) {
        match token {
            Symbol(symbol) => self.operator_symbol(symbol, names, found),
            Word(word) => {
                let symbols = implied_operators(word).unwrap_or_default().bytes();
                self.operator.clear();
                symbols.chain([b' ']).for_each(|symbol| self.operator_symbol(symbol, names, found));
            }
            _ => self.operator.clear(),
        }
    }

    /// Tokens do not show where one operator ends and the next starts, so every part of a run of symbols counts.
    fn operator_symbol(&mut self, symbol: u8, names: &Names, found: &mut Findings) {
        if !b"+-*/<>=~!@#%^&|`?".contains(&symbol) {
            return self.operator.clear();
        }
        if let Some(older) = self.operator.prefix().get(1..MAX_OPERATOR) {
            self.operator = Text::of(older);
        }
        self.operator.push(symbol);
        let run = self.operator.prefix();
        for operator in (0..run.len()).filter_map(|start| run.get(start..)) {
            names.report(Name::of_operator(if operator == b"!=" { b"<>" } else { operator }), Use::Call, found);
        }
    }

    /// Ends the statement.
    pub fn finish(&mut self, evaluation: Evaluation, names: &Names, found: &mut Findings) {
        self.resolve(Symbol(b';'), evaluation, names, found);
        found.draw(take(&mut self.inserted));
        (self.context, self.target) = Default::default();
        self.queries.clear();
        self.operator.clear();
    }
}

fn adds_sequence(word: &[u8]) -> bool {
    matches!(word, b"serial" | b"bigserial" | b"smallserial" | b"serial2" | b"serial4" | b"serial8")
        || matches!(word, b"identity" | b"nextval")
}
