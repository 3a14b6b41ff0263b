//! The arguments of one call of `set_config(setting_name, new_value, is_local)`.

use std::mem::take;

use super::SettingChange;
use super::findings::{Assignment, Findings, TempSchema};
use super::lookup::Lookup;
use super::token::Text;
use super::token::Token::{self, Name, Symbol, Word};

const NAME: u8 = 0;
const VALUE: u8 = 1;
const IS_LOCAL: u8 = 2;

#[derive(Default)]
pub struct SetConfig {
    /// The depth of the call's own parentheses.
    depth: u32,
    /// `$n` is a parameter of the Bind.
    has_bind: bool,
    position: u8,
    argument: Argument,
    /// The last string in the name argument.
    name_text: Text,
    name: Option<Constant>,
    how: Assignment,
    /// Only the server knows the value of `is_local`.
    may_be_local: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Constant {
    String {
        truthy: bool,
    },
    Parameter(u32),
    True,
    False,
    Null,
    /// The column `name`, which a `WHERE` may restrict to one value: see [`Lookup`].
    NameColumn,
}

/// Tracks whether an argument is a single constant, ignoring parentheses and casts that keep its value.
#[derive(Clone, Copy, Default, PartialEq)]
enum Argument {
    #[default]
    Start,
    /// An argument's name, and how much of `=>` or `:=` has followed.
    Label(u8, Option<u8>),
    BeforeConstant,
    Constant(Constant),
    /// A cast to `character`, which keeps one letter unless `varying` follows.
    Truncated(Constant),
    Expression,
}

impl SetConfig {
    pub fn new(depth: u32, has_bind: bool) -> Self {
        Self { depth, has_bind, position: NAME, ..Self::default() }
    }

    pub fn encloses(&self, depth: u32) -> bool {
        depth > self.depth
    }

    pub fn push(&mut self, token: Token<'_>, depth: u32) {
        match token {
            Symbol(b',') if depth.saturating_sub(1) == self.depth => return self.end_argument(),
            Token::String(Some(name)) if self.position == NAME => self.name_text = Text::of(name),
            Token::String(value) if self.position == VALUE => {
                self.how.temporary_schema = self.how.temporary_schema.max(TempSchema::within(value));
            }
            _ => {}
        }
        self.argument = match (self.argument, token) {
            (Argument::Start, Word(b"setting_name")) => Argument::Label(NAME, None),
            (Argument::Start, Word(b"new_value")) => Argument::Label(VALUE, None),
            (Argument::Start, Word(b"is_local")) => Argument::Label(IS_LOCAL, None),
            (Argument::Label(position, None), Symbol(half)) => Argument::Label(position, Some(half)),
            (Argument::Label(position, Some(b'=')), Symbol(b'>'))
            | (Argument::Label(position, Some(b':')), Symbol(b'=')) => {
                self.position = position;
                Argument::BeforeConstant
            }
            (Argument::Start | Argument::BeforeConstant, _) => match token {
                Symbol(b'(') | Word(b"cast") => Argument::BeforeConstant,
                _ if is_lossless_type(token) => Argument::BeforeConstant,
                _ => Constant::of(token).map_or(Argument::Expression, Argument::Constant),
            },
            (Argument::Constant(constant), Word(b"character")) => Argument::Truncated(constant),
            (Argument::Truncated(constant), Word(b"varying")) => Argument::Constant(constant),
            (Argument::Constant(_), Symbol(b')' | b':') | Word(b"as")) => self.argument,
            (Argument::Constant(_), _) if is_lossless_type(token) => self.argument,
            _ => Argument::Expression,
        };
    }

    fn end_argument(&mut self) {
        let constant = match take(&mut self.argument) {
            Argument::Constant(constant) => Some(constant),
            _ => None,
        };
        match self.position {
            NAME => self.name = constant,
            VALUE => self.how.reset = constant == Some(Constant::Null),
            _ => {
                self.how.local = matches!(constant, Some(Constant::True | Constant::String { truthy: true }));
                self.may_be_local = !matches!(constant, Some(Constant::False | Constant::Null));
            }
        }
        self.position = self.position.saturating_add(1);
    }

    /// Reports the call, or returns a [`Lookup`] if the rest of the statement gives the setting's name.
    pub fn finish(mut self, found: &mut Findings) -> Option<Lookup> {
        self.end_argument();
        found.facts.sets_locally |= self.may_be_local;
        match self.name {
            Some(Constant::NameColumn) => return Some(Lookup::new(self.how)),
            Some(Constant::String { .. }) => found.assign(self.name_text.whole(), self.how),
            Some(Constant::Parameter(number)) if self.has_bind => {
                match number.checked_sub(1).and_then(|it| u16::try_from(it).ok()) {
                    Some(index) if self.how.local => found.assign_parameter_locally(index),
                    Some(index) => found.change(SettingChange::SetParameter(index)),
                    None => found.assign(None, self.how),
                }
            }
            _ => found.assign(None, self.how),
        }
        None
    }
}

impl Constant {
    fn of(token: Token<'_>) -> Option<Self> {
        const TRUE: [&[u8]; 6] = [b"t", b"true", b"y", b"yes", b"on", b"1"];
        match token {
            Token::String(Some(text)) => {
                Some(Self::String { truthy: TRUE.iter().any(|word| word.eq_ignore_ascii_case(text)) })
            }
            Token::Parameter(number) => Some(Self::Parameter(number)),
            Word(b"true") => Some(Self::True),
            Word(b"false") => Some(Self::False),
            Word(b"null") => Some(Self::Null),
            Word(b"name") => Some(Self::NameColumn),
            _ => None,
        }
    }
}

/// Part of the name of a type to which a cast keeps the value.
fn is_lossless_type(token: Token<'_>) -> bool {
    match token {
        Word(name) | Name(name) => matches!(name, b"text" | b"varchar" | b"bool" | b"boolean" | b"pg_catalog"),
        _ => token == Symbol(b'.'),
    }
}
