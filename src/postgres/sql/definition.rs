//! `CREATE`, `ALTER` and `DROP`: temporary objects, `CONCURRENTLY`, and the end of a routine body.

use super::calls::Evaluation;
use super::database::Action;
use super::findings::Findings;
use super::language::Language;
use super::next::Next;
use super::token::Token::{self, Symbol, Word};
use super::{Kind, Pin};

pub struct Definition {
    action: Action,
    /// `None` while reading modifiers such as `TEMP` or `OR REPLACE`.
    object: Option<Object>,
    lifetime: Lifetime,
    concurrently: bool,
    language: Language,
    after: After,
}

#[derive(Clone, Copy, PartialEq)]
enum Object {
    /// A table or a materialized view, which can be filled by a query.
    Table,
    /// An index or a domain, whose expressions may run on existing rows.
    Checked,
    /// An aggregate, an operator or a cast. It names functions without parentheses, and its own uses may name nothing.
    Indirect,
    Extension,
    Routine,
    /// A routine, between `BEGIN ATOMIC` and its `END`.
    RoutineBody,
    /// An object that belongs to no schema.
    Global,
    Other,
}

#[derive(Clone, Copy, PartialEq)]
enum Lifetime {
    Permanent,
    Session,
    Transaction,
}

/// What was read last, outside parentheses.
#[derive(Clone, Copy, PartialEq)]
enum After {
    Other,
    On,
    OnCommit,
    Schema,
    TemporarySchema,
    As,
    Begin,
    /// `BEGIN ATOMIC` or a semicolon: the only places for the `END` of a body.
    BodyStatement,
}

impl Definition {
    pub fn new(action: Action) -> Self {
        let (lifetime, language) = (Lifetime::Permanent, Language::default());
        Self { action, object: None, lifetime, concurrently: false, language, after: After::Other }
    }

    pub fn push(&mut self, token: Token<'_>, depth: u32, found: &mut Findings) -> Next {
        let Some(object) = self.object else {
            return self.object_type(token, found);
        };
        if depth > 0 {
            return Next::Stay;
        }
        let after = std::mem::replace(&mut self.after, After::Other);
        if object == Object::Routine && self.action == Action::Create {
            self.language.push(token);
        }
        match (object, after, token) {
            (Object::RoutineBody, After::BodyStatement, Word(b"end")) => self.object = Some(Object::Routine),
            (Object::RoutineBody, _, Symbol(b';')) => self.after = After::BodyStatement,
            (Object::RoutineBody, ..) => {}
            (Object::Routine, _, Word(b"as")) => self.after = After::As,
            (Object::Routine, _, Word(b"begin")) => self.after = After::Begin,
            (Object::Routine, After::Begin, Word(b"atomic")) => {
                self.object = Some(Object::RoutineBody);
                self.after = After::BodyStatement;
            }
            (Object::Table, _, Word(b"as")) if self.action == Action::Create => {
                self.report(found);
                return Next::Inner;
            }
            (Object::Table, _, Word(b"on")) => self.after = After::On,
            (Object::Table, After::On, Word(b"commit")) => self.after = After::OnCommit,
            (_, After::OnCommit, Word(b"drop")) => self.lifetime = Lifetime::Transaction,
            (_, After::TemporarySchema, Symbol(b'.')) => self.lifetime = Lifetime::Session,
            (_, After::Schema, _) if token.is_temporary_schema() => self.lifetime = Lifetime::Session,
            // Without a dot it is only an entry in a function's own search path.
            _ if token.is_temporary_schema() => self.after = After::TemporarySchema,
            (_, _, Word(b"schema")) => self.after = After::Schema,
            (_, _, Word(b"concurrently")) => self.concurrently = true,
            _ => {}
        }
        Next::Stay
    }

    fn object_type(&mut self, token: Token<'_>, found: &mut Findings) -> Next {
        self.object = match token {
            Word(b"temp" | b"temporary") => {
                self.lifetime = Lifetime::Session;
                None
            }
            Word(b"or" | b"replace" | b"global" | b"local" | b"unlogged" | b"unique") => None,
            Word(b"database") => return Next::Database(self.action),
            Word(b"system" | b"tablespace" | b"subscription") => {
                found.facts.is_external = true;
                return Next::Rest(Kind::Stepwise);
            }
            Word(b"table" | b"materialized") => Some(Object::Table),
            Word(b"index" | b"domain") => Some(Object::Checked),
            Word(b"aggregate" | b"operator" | b"cast") => Some(Object::Indirect),
            Word(b"extension") => Some(Object::Extension),
            Word(b"function" | b"procedure") => Some(Object::Routine),
            Word(b"role" | b"user" | b"group" | b"schema") => Some(Object::Global),
            _ => Some(Object::Other),
        };
        Next::Stay
    }

    fn report(&self, found: &mut Findings) {
        match (self.action, self.lifetime) {
            (Action::Create, Lifetime::Session) => found.pin(Pin::TemporaryObject),
            (Action::Create, Lifetime::Permanent) => found.facts.creates |= self.object != Some(Object::Global),
            (Action::Create, Lifetime::Transaction) => found.facts.uses_temporary = true,
            _ => {}
        }
    }

    pub fn finish(self, found: &mut Findings) -> Kind {
        self.report(found);
        if self.concurrently {
            found.concurrent();
        }
        let is_opaque =
            self.language == Language::Other || matches!(self.object, Some(Object::Indirect | Object::Extension));
        if is_opaque && self.action != Action::Drop {
            found.effects().defines_code = true;
            found.effects().keeps_globals |= self.language == Language::Other;
        }
        if self.concurrently { Kind::Stepwise } else { Kind::Other }
    }

    pub fn evaluation(&self) -> Evaluation {
        match (self.action, self.object) {
            (Action::Drop, _) => Evaluation::Never,
            (Action::Alter, Some(Object::Table)) | (_, Some(Object::Checked)) => Evaluation::Maybe,
            _ => Evaluation::Stored,
        }
    }

    pub fn expects_body(&self) -> bool {
        self.after == After::As
    }

    pub fn in_routine_body(&self) -> bool {
        self.object == Some(Object::RoutineBody)
    }
}
