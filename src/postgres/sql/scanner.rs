//! Splits SQL into statements, and combines what they do into [`Facts`].

use std::mem::take;
use std::sync::Arc;

use super::block::{Block, Role};
use super::calls::{Calls, Evaluation};
use super::cleanup::Recogniser;
use super::dynamic::{DynamicSql, Expression};
use super::findings::{Findings, Place};
use super::hints::Hints;
use super::language::ForeignCode;
use super::nested::{Nested, Purpose};
use super::skim::skim;
use super::statement::Statement;
use super::token::Sink;
use super::token::Token::{self, Symbol, Word};
use super::tokenizer::{Ending, Tokenizer};
use super::uses::{Names, Uses};
use super::{Behaviour, Dialect, Facts, Index, Kind, Name, PinOn, Use};

/// How deeply strings are scanned as SQL: a `DO` body and its strings, then the same for a nested `DO`.
const MAX_LEVEL: u8 = 4;

/// The facts of a whole query string, without those of the server's own code. Ordinary SQL costs no allocation.
pub fn scan(sql: &[u8], dialect: Dialect, pin_on: &PinOn) -> Facts {
    scan_with(sql, dialect, pin_on, None)
}

/// [`scan`], with the facts of the code that the names in `index` run.
pub fn scan_with(sql: &[u8], dialect: Dialect, pin_on: &PinOn, index: Option<&Arc<Index>>) -> Facts {
    skim(sql, dialect, pin_on, index.map(Arc::as_ref)).unwrap_or_else(|| scan_fully(sql, dialect, pin_on, index))
}

/// A scanner is large, and stays off the stack of the fast path.
#[inline(never)]
fn scan_fully(sql: &[u8], dialect: Dialect, pin_on: &PinOn, index: Option<&Arc<Index>>) -> Facts {
    let mut scanner = Scanner::with(dialect, pin_on, index);
    scanner.feed(sql);
    scanner.conclude().take_facts()
}

/// The facts of a statement that uses each of `names` in every way.
pub fn facts_of(names: &[Box<[u8]>], index: &Index) -> Facts {
    let mut found = Findings::new(Place::Request);
    for name in names {
        if let Some(behaviour) = index.get_or_guess(Name::of(name)).map(|named| named.behaviour(Use::Any)) {
            behaviour.report(&mut found);
            found.draw(behaviour.draws());
        }
        if index.get(Name::of(name)).is_none() {
            found.unseen(name, false);
        }
    }
    if let Some(every) = index.get(Name::STATEMENT).filter(|_| !names.is_empty()) {
        every.behaviour(Use::Call).report(&mut found);
    }
    found.close(Some(index));
    found.take_facts()
}

/// What a scanner shares with those for the strings inside its SQL.
#[derive(Clone)]
pub struct Environment {
    dialect: Dialect,
    pin_on: PinOn,
    names: Names,
    /// How many strings the SQL is inside.
    level: u8,
}

impl Environment {
    pub fn new(dialect: Dialect, pin_on: &PinOn, names: Names) -> Self {
        Self { dialect, pin_on: pin_on.clone(), names, level: 0 }
    }

    /// `None` if strings are nested too deeply.
    pub fn inner_scanner(&self, place: Place) -> Option<Scanner> {
        (self.level < MAX_LEVEL).then(|| Scanner::at(place, Self { level: self.level + 1, ..self.clone() }))
    }
}

/// [`scan`] for SQL that arrives in pieces, in linear time and bounded memory.
///
/// It reports [`Pin::UnknownSetting`](super::Pin::UnknownSetting) beyond these limits: 256
/// settings or databases named; 20,000 prepared statements named; 128 bytes in a setting's name or a
/// dollar quote's tag; 1 MiB in a `U&` literal; 16 `set_config` calls or 2 `DO` blocks inside each other.
pub struct Scanner(Tokenizer<Script>);

impl Scanner {
    pub fn new(dialect: Dialect, pin_on: &PinOn) -> Self {
        Self::with(dialect, pin_on, None)
    }

    pub fn with(dialect: Dialect, pin_on: &PinOn, index: Option<&Arc<Index>>) -> Self {
        let names = index.cloned().map_or(Names::Ignored, Names::Indexed);
        Self::at(Place::Request, Environment::new(dialect, pin_on, names))
    }

    pub fn feed(&mut self, sql: &[u8]) {
        self.0.feed(sql);
    }

    pub fn finish(mut self) -> Facts {
        self.conclude().take_facts()
    }

    pub(super) fn at(place: Place, environment: Environment) -> Self {
        let dialect = environment.dialect;
        let is_surveyed = matches!(environment.names, Names::Collected);
        let script = Script {
            found: if is_surveyed { Findings::of_server_code(place) } else { Findings::new(place) },
            stored: Findings::new(place),
            statement: Statement::default(),
            calls: Calls::default(),
            uses: Uses::default(),
            cleanup: Recogniser::default(),
            block: (place == Place::Block).then(Block::default),
            dynamic: None,
            foreign: None,
            hints: None,
            nested: Nested::default(),
            environment,
            depth: 0,
        };
        Self(Tokenizer::new(dialect, script))
    }

    pub(super) fn conclude(&mut self) -> &mut Findings {
        let ending = self.0.finish();
        let script = self.0.sink();
        let kind = script.end_statement();
        script.found.statement(match ending {
            Ending::Clean => kind,
            Ending::Unterminated => Kind::Other,
            // The safest assumption: the statement may have committed in part.
            Ending::Overflow => Kind::Stepwise,
        });
        if ending == Ending::Overflow {
            script.found.unknown_setting();
            script.found.facts.may_write = true;
        }
        if let Some(hints) = script.hints.take() {
            hints.finish().report(&mut script.found);
        }
        script.nested.conclude(&mut script.found);
        script.found.close(script.environment.names.index());
        &mut script.found
    }
}

struct Script {
    found: Findings,
    /// What the expressions in a definition do when they run.
    stored: Findings,
    statement: Statement,
    calls: Calls,
    uses: Uses,
    cleanup: Recogniser,
    /// The PL/pgSQL around the statements, in the body of a `DO` or a routine.
    block: Option<Block>,
    dynamic: Option<Box<DynamicSql>>,
    /// The body of a `DO`, whose language may be named after it.
    foreign: Option<Box<ForeignCode>>,
    /// What a request's strings hint at, from the point where it is known to run unreadable code.
    hints: Option<Box<Hints>>,
    nested: Nested,
    environment: Environment,
    /// Open parentheses and brackets.
    depth: u32,
}

impl Script {
    fn end_statement(&mut self) -> Kind {
        let (evaluation, names) = (self.statement.evaluation(), &self.environment.names);
        let target = if evaluation.is_stored() { &mut self.stored } else { &mut self.found };
        self.calls.finish(target);
        self.uses.finish(evaluation, names, target);
        self.found.merge_stored(&mut self.stored, evaluation == Evaluation::Maybe);
        if let Some(expression) = self.dynamic.as_mut().and_then(|dynamic| dynamic.end_statement()) {
            self.execute(&expression);
        }
        if let Some(foreign) = self.foreign.take().filter(|_| self.statement.is_foreign_do()) {
            self.nested.finish(&mut Findings::new(Place::Block));
            // Only the server knows whether the language is trusted.
            foreign.finish().and(&Behaviour::external()).report(&mut self.found);
        }
        self.nested.finish(&mut self.found);
        let runs_code = self.statement.runs_code();
        let kind = take(&mut self.statement).finish(&mut self.found);
        let is_cleanup = self.cleanup.finish().is_some_and(|cleanup| self.found.cleanup(cleanup));
        if runs_code && kind != Kind::Empty && !is_cleanup && self.found.place == Place::Request {
            self.found.imply(Name::STATEMENT, Use::Call);
        }
        for (name, how) in self.found.take_implied() {
            let draws = self.environment.names.report(name, how, &mut self.found);
            self.found.draw(draws);
        }
        if is_cleanup { Kind::Session } else { kind }
    }

    fn execute(&mut self, expression: &Expression) {
        match (expression.sql(self.environment.dialect), self.environment.inner_scanner(Place::Dynamic)) {
            (Some(sql), Some(mut scanner)) => {
                scanner.feed(&sql);
                self.found.merge(scanner.conclude());
            }
            _ => self.found.unreadable(),
        }
    }

    /// A routine's language may be named after its body, so the body's first token has to tell.
    fn start_routine(&mut self, token: Token<'_>) {
        let is_block = matches!(token, Word(b"begin" | b"declare") | Symbol(b'<' | b'#'));
        self.found.place = if is_block { Place::Block } else { Place::Dynamic };
        self.block = is_block.then(Block::default);
    }

    /// How many parentheses enclose a token. A parenthesis does not enclose itself.
    fn depth_of(&mut self, token: Token<'_>) -> u32 {
        let before = self.depth;
        self.depth = match token {
            Symbol(b'(' | b'[') => before.saturating_add(1),
            Symbol(b')' | b']') => before.saturating_sub(1),
            _ => before,
        };
        before.min(self.depth)
    }
}

impl Sink for Script {
    fn token(&mut self, token: Token<'_>) {
        let depth = self.depth_of(token);
        if self.found.place == Place::Routine {
            self.start_routine(token);
        }
        // Semicolons also separate a rule's actions, and the statements of `BEGIN ATOMIC`.
        if token == Symbol(b';') && depth == 0 && !self.statement.in_routine_body() {
            let kind = self.end_statement();
            self.found.statement(kind);
            if let Some(block) = &mut self.block {
                block.end_statement();
            }
            return;
        }
        let evaluation = self.statement.evaluation();
        let target = if evaluation.is_stored() { &mut self.stored } else { &mut self.found };
        self.uses.resolve(token, evaluation, &self.environment.names, target);
        let role = self.block.as_mut().map(|block| block.push(token, depth));
        self.found.facts.defers |= matches!((&role, token), (Some(Role::Procedural), Word(b"open")));
        match role {
            None | Some(Role::Sql) => self.statement.push(token, depth, &mut self.found),
            Some(Role::Assignment) => self.statement = Statement::default(),
            Some(Role::Procedural) => {}
        }
        if let Some(expression) = role.and_then(|role| self.dynamic.get_or_insert_default().push(token, role, depth)) {
            self.execute(&expression);
        }
        self.cleanup.push(token);
        let (evaluation, Environment { pin_on, names, .. }) = (self.statement.evaluation(), &self.environment);
        let target = if evaluation.is_stored() { &mut self.stored } else { &mut self.found };
        self.calls.push(token, depth, evaluation, pin_on, target);
        if !matches!(names, Names::Ignored) && evaluation != Evaluation::Never && self.statement.runs_code() {
            self.uses.push(token, names, target);
        }
        self.nested.push(token, depth, &mut self.found);
    }

    fn string_start(&mut self) {
        if self.found.place == Place::Request && self.found.is_unreadable() {
            self.hints.get_or_insert_default().feed(b";");
        }
        let purpose = match (&self.block, self.statement.evaluation()) {
            _ if self.statement.is_do() => Purpose::Run,
            _ if self.statement.expects_body() => Purpose::Store,
            (_, Evaluation::Never | Evaluation::Stored) | (None | Some(Block::Raise), _) => return,
            _ if self.dynamic.as_ref().is_some_and(|dynamic| dynamic.expects_sql()) => Purpose::Execute,
            (Some(_), _) => Purpose::Unknown,
        };
        if purpose == Purpose::Run {
            self.foreign.get_or_insert_default().feed(b" ");
        }
        self.nested.open(purpose, self.depth, &self.environment, &mut self.found);
    }

    fn string_part(&mut self, part: &[u8]) {
        self.nested.feed(part);
        if let Some(dynamic) = &mut self.dynamic {
            dynamic.string_part(part);
        }
        if let Some(foreign) = &mut self.foreign {
            foreign.feed(part);
        }
        if let Some(hints) = &mut self.hints {
            hints.feed(part);
        }
    }

    fn overflow(&mut self) {
        self.found.unknown_setting();
    }
}
