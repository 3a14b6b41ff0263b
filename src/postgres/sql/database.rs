//! `CREATE`, `ALTER` and `DROP DATABASE`: which database must have no connections.

use super::Kind;
use super::definition::Action;
use super::findings::Findings;
use super::token::Text;
use super::token::Token::{self, Name, Symbol, Word};

const DEFAULT_TEMPLATE: &[u8] = b"template1";

pub struct Database {
    action: Action,
    /// The database to vacate, as far as is known yet.
    name: Text,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Name,
    /// The name of an option, or what `ALTER` is to do.
    Option,
    Value,
    Template,
    /// `ALTER DATABASE … SET`.
    Set,
    Renames,
    Vacates,
    /// An `ALTER` that minds no connection, and runs in a transaction like any other.
    Harmless,
}

impl Database {
    pub fn new(action: Action) -> Self {
        Self { action, name: Text::default(), stage: Stage::Name }
    }

    pub fn push(&mut self, token: Token<'_>) {
        use Action::{Alter, Create, Drop};
        self.stage = match (self.action, self.stage, token) {
            (Create, Stage::Name, _) => self.named(DEFAULT_TEMPLATE, Stage::Option),
            (_, Stage::Name, Word(name) | Name(name)) => self.named(name, Stage::Option),
            (Drop, Stage::Option, Word(b"exists")) => Stage::Name,
            (Drop, ..) => Stage::Vacates,
            (_, Stage::Option, Word(b"with" | b"connection")) => Stage::Option,
            (Create, Stage::Option, Word(b"template") | Name(b"template")) => Stage::Template,
            (Create, Stage::Option, _) => Stage::Value,
            (Create, stage, Symbol(_)) => stage,
            (Create, Stage::Template, Word(b"default")) => Stage::Option,
            (Create, Stage::Template, Word(name) | Name(name) | Token::String(Some(name))) => {
                self.named(name, Stage::Option)
            }
            (Create, ..) => Stage::Option,
            (Alter, Stage::Option, Word(b"rename")) => Stage::Renames,
            (Alter, Stage::Option, Word(b"set")) => Stage::Set,
            (Alter, Stage::Option | Stage::Set, Word(b"tablespace")) => Stage::Vacates,
            (Alter, stage @ (Stage::Renames | Stage::Vacates), _) => stage,
            (Alter, ..) => Stage::Harmless,
        };
    }

    fn named(&mut self, name: &[u8], next: Stage) -> Stage {
        self.name = Text::of(name);
        next
    }

    pub fn finish(self, found: &mut Findings) -> Kind {
        let (vacates, kind) = match (self.action, self.stage) {
            (_, Stage::Name) => (false, Kind::Other),
            (Action::Create | Action::Drop, _) | (_, Stage::Vacates) => (true, Kind::Stepwise),
            (Action::Alter, stage) => (stage == Stage::Renames, Kind::Other),
        };
        if vacates {
            found.vacate(self.name.start());
        }
        kind
    }
}
