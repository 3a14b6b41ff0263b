//! Finds the types of a PL/pgSQL function's variables.

use super::token::Token::{Symbol, Word};
use super::tokenizer::tokenize;
use super::{Dialect, Name};

#[derive(Clone, Copy)]
enum Position {
    Statements,
    BeforeVariable,
    BeforeType,
    AfterType,
}

/// The first name in the type of each variable, such as `orders` in `orders.total%TYPE`.
pub fn declared_types(body: &[u8]) -> Vec<Name> {
    let (mut types, mut position) = (Vec::new(), Position::Statements);
    tokenize(body, Dialect::default(), |token| {
        position = match (position, token) {
            (_, Word(b"declare")) => Position::BeforeVariable,
            (Position::Statements, _) | (_, Word(b"begin")) => Position::Statements,
            (_, Symbol(b';')) => Position::BeforeVariable,
            (Position::BeforeVariable, _) | (Position::BeforeType, Word(b"constant")) => Position::BeforeType,
            (Position::BeforeType, _) => {
                types.extend(token.identifier().map(Name::of));
                Position::AfterType
            }
            (Position::AfterType, _) => Position::AfterType,
        };
    });
    types
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_types_in_declarations_count() {
        let body = b"DECLARE a Orders%ROWTYPE; b constant /* c */ \"state\" := f(x);
            BEGIN SELECT y; z := 1; DECLARE c s.t.total%TYPE; BEGIN END; END";
        assert_eq!(declared_types(body), [&b"orders"[..], b"state", b"s"].map(Name::of));
    }
}
