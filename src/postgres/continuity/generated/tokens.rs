//! The tokens of a whole SQL text, with their places in it.

use std::cell::Cell;

use crate::postgres::sql::{self, Dialect, Ending, Tokenizer, is_among};

#[derive(Debug, PartialEq)]
enum Kind {
    Word(Box<[u8]>),
    Name(Box<[u8]>),
    String,
    Parameter,
    Number,
    Symbol(u8),
}

#[derive(Debug)]
pub struct Token {
    kind: Kind,
    start: usize,
    /// A parenthesis or a bracket has the depth of what surrounds it.
    depth: u32,
}

impl Token {
    /// `None` if a quote or a comment is left open.
    pub fn all(sql: &[u8], dialect: Dialect) -> Option<Vec<Self>> {
        let (position, mut depth, mut tokens) = (Cell::new(0usize), 0u32, Vec::new());
        let mut tokenizer = Tokenizer::new(dialect, |token: sql::Token<'_>| {
            // A symbol comes with its own byte, and a word with the byte after it.
            let (kind, before) = match token {
                sql::Token::Word(word) => (Kind::Word(word.into()), word.len()),
                sql::Token::Name(name) => (Kind::Name(name.into()), 0),
                sql::Token::String(_) => (Kind::String, 0),
                sql::Token::Parameter(_) => (Kind::Parameter, 0),
                sql::Token::Number => (Kind::Number, 0),
                sql::Token::Symbol(symbol) => (Kind::Symbol(symbol), 0),
            };
            let opens = matches!(kind, Kind::Symbol(b'(' | b'['));
            depth = depth.saturating_sub(matches!(kind, Kind::Symbol(b')' | b']')).into());
            tokens.push(Self { kind, start: position.get().saturating_sub(before), depth });
            depth = depth.saturating_add(opens.into());
        });
        for byte in sql.chunks(1) {
            tokenizer.feed(byte);
            position.set(position.get() + 1);
        }
        let ending = tokenizer.finish();
        drop(tokenizer);
        (ending == Ending::Clean).then_some(tokens)
    }

    /// Exact only for a keyword, a parenthesis, a comma or a semicolon. So is [`Self::end`].
    pub fn start(&self) -> usize {
        self.start
    }

    pub fn end(&self) -> usize {
        self.start + if let Kind::Word(word) = &self.kind { word.len() } else { 1 }
    }

    pub fn depth(&self) -> u32 {
        self.depth
    }

    /// Whether it is one of these keywords or symbols, which are separated by spaces.
    pub fn is(&self, texts: &str) -> bool {
        match &self.kind {
            Kind::Word(word) => is_among(word, texts),
            Kind::Symbol(symbol) => is_among(&[*symbol], texts),
            _ => false,
        }
    }

    /// Whether it is one of these identifiers, quoted or not.
    pub fn names(&self, names: &str) -> bool {
        self.identifier().is_some_and(|name| is_among(name, names))
    }

    pub fn identifier(&self) -> Option<&[u8]> {
        match &self.kind {
            Kind::Word(name) | Kind::Name(name) => Some(name),
            _ => None,
        }
    }

    pub fn is_constant(&self) -> bool {
        self.kind == Kind::Number || self.is_untyped()
    }

    /// Whether the server may take its type from the column that it is assigned to.
    pub fn is_untyped(&self) -> bool {
        matches!(self.kind, Kind::String | Kind::Parameter) || self.is("null")
    }
}

/// Takes these keywords or symbols, in this order, off the front of `tokens`, if all of them are there.
pub fn take<'a>(tokens: &mut &'a [Token], texts: &str) -> Option<&'a [Token]> {
    let (taken, rest) = tokens.split_at_checked(texts.split(' ').count())?;
    taken.iter().zip(texts.split(' ')).all(|(token, text)| token.is(text)).then(|| *tokens = rest)?;
    Some(taken)
}

/// Takes a parenthesis off the front of `tokens`. Returns what is inside it, and the token that closes it.
pub fn take_group<'a>(tokens: &mut &'a [Token]) -> Option<(&'a [Token], &'a Token)> {
    let (open, rest) = tokens.split_first().filter(|(open, _)| open.is("("))?;
    let (inside, rest) = rest.split_at_checked(rest.iter().position(|token| token.depth == open.depth)?)?;
    let (close, rest) = rest.split_first()?;
    *tokens = rest;
    Some((inside, close))
}

/// Takes a name, which may be qualified, off the front of `tokens`. A dot that no identifier follows is left.
pub fn take_name<'a>(tokens: &mut &'a [Token]) -> Option<Vec<&'a [u8]>> {
    let mut parts = vec![tokens.split_off_first()?.identifier()?];
    while let [dot, part, rest @ ..] = *tokens
        && let Some(part) = part.identifier().filter(|_| dot.is("."))
    {
        parts.push(part);
        *tokens = rest;
    }
    Some(parts)
}

/// The items of a list that is separated by commas.
pub fn items(tokens: &[Token]) -> impl Iterator<Item = &[Token]> {
    let depth = tokens.first().map(Token::depth);
    tokens.split(move |token| Some(token.depth) == depth && token.is(","))
}

/// Whether an item ends in `*`, and so stands for any number of columns.
pub fn has_star(item: &[Token]) -> bool {
    item.last().is_some_and(|token| token.is("*"))
}
