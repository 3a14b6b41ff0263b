//! Writes SQL without its literals and comments, so that an operator can read it without seeing anyone's data.
//!
//! The text is put together from the tokens that are known to be code. Nothing else is copied from the SQL.

use super::Dialect;
use super::token::{Sink, Token};
use super::tokenizer::{Tokenizer, is_space, is_word};

/// Each literal becomes `?`, and each run of white space one space. `sql` may be cut off anywhere.
pub fn redact(sql: &[u8], dialect: Dialect) -> String {
    let mut tokenizer = Tokenizer::new(dialect, Redactor { sql, ..Redactor::default() });
    for byte in sql.chunks(1) {
        tokenizer.feed(byte);
        tokenizer.sink().advance();
    }
    tokenizer.finish();
    String::from_utf8_lossy(&tokenizer.sink().out).into_owned()
}

#[derive(Default)]
struct Redactor<'a> {
    sql: &'a [u8],
    /// Of the byte that the tokenizer is reading. A word is reported at the byte after it.
    position: usize,
    out: Vec<u8>,
    has_space: bool,
    last: Last,
    clause: Clause,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Last {
    #[default]
    Code,
    /// The tokenizer reports the rest of `1e9` or `0xFF` as a word.
    Number,
    OpenString,
}

/// `SET name = value`, alone or in an `ALTER`, takes a bare or quoted word as a literal.
#[derive(Clone, Copy, Default, PartialEq)]
enum Clause {
    #[default]
    Start,
    Alter,
    SettingName,
    SettingValue,
    Other,
}

impl Redactor<'_> {
    fn advance(&mut self) {
        self.has_space |= self.sql.get(self.position).is_some_and(|byte| is_space(*byte));
        self.position += 1;
    }

    fn write(&mut self, text: &[u8]) {
        let is_inside_word = |byte: Option<&u8>| byte.is_some_and(|byte| is_word(*byte) || *byte == b'?');
        let would_join = is_inside_word(self.out.last()) && is_inside_word(text.first());
        if (self.has_space && !self.out.is_empty()) || would_join {
            self.out.push(b' ');
        }
        self.out.extend(text);
        self.has_space = false;
    }

    /// In the client's letter case, or in quotes if that is how it was written.
    fn write_name(&mut self, name: &[u8]) {
        let before = self.sql.get(..self.position).unwrap_or_default();
        let written = before.len().checked_sub(name.len()).and_then(|start| before.get(start..));
        match written.filter(|written| written.eq_ignore_ascii_case(name)) {
            Some(written) => self.write(written),
            None => self.write(&[b"\"", name, b"\""].concat()),
        }
    }
}

impl Sink for Redactor<'_> {
    fn string_start(&mut self) {
        self.write(b"?");
        self.last = Last::OpenString;
    }

    fn token(&mut self, token: Token<'_>) {
        match token {
            // It is reported only at the start of the next token.
            Token::String(_) if self.last == Last::OpenString => {
                self.has_space = self.sql.get(self.position.saturating_sub(1)).is_some_and(|byte| is_space(*byte));
            }
            Token::Word(_) if self.last == Last::Number && !self.has_space => {}
            Token::Word(_) | Token::Name(_) if self.clause == Clause::SettingValue => self.write(b"?"),
            Token::Word(name) | Token::Name(name) => self.write_name(name),
            Token::String(_) | Token::Number => self.write(b"?"),
            Token::Parameter(number) => self.write(format!("${number}").as_bytes()),
            Token::Symbol(symbol) => self.write(&[symbol]),
        }
        self.last = if token == Token::Number { Last::Number } else { Last::Code };
        self.clause = match (self.clause, token) {
            (_, Token::Symbol(b';')) => Clause::Start,
            (Clause::Start | Clause::Alter, Token::Word(b"set")) => Clause::SettingName,
            (Clause::Start, Token::Word(b"alter")) => Clause::Alter,
            (Clause::Start, _) => Clause::Other,
            (Clause::SettingName, Token::Symbol(b'=') | Token::Word(b"to")) => Clause::SettingValue,
            (clause, _) => clause,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_code_stays_as_written_and_each_literal_goes() {
        for (sql, expected) in [
            ("SELECT pg_sleep(60)", "SELECT pg_sleep(?)"),
            ("UPDATE  a.T\n SET n = n - 1.5e3 WHERE id=$1", "UPDATE a.T SET n = n - ? WHERE id=$1"),
            ("SELECT \"Order\".\"Id\" FROM \"Order\"", "SELECT \"Order\".\"Id\" FROM \"Order\""),
            ("f('a b', E'\\'x', $t$ y $t$, U&'z', x'ff', 0xAB, 1_000)", "f(?, ?, ?, ?, ?, ?, ?)"),
            ("a/* 'x' */b -- y\nc 'x'\n'y' d", "a b c ? d"),
            ("SET app.key TO \"x\"; set b = y; TABLE t", "SET app.key TO ?; set b = ?; TABLE t"),
            ("ALTER ROLE r SET app.key = x; UPDATE t SET a = b", "ALTER ROLE r SET app.key = ?; UPDATE t SET a = b"),
        ] {
            assert_eq!(redact(sql.as_bytes(), Dialect::default()), expected);
        }
    }

    #[test]
    fn no_literal_shows_wherever_the_sql_is_cut_off() {
        let sql =
            br"SELECT 'Z''Z', E'Z\'Z', $$Z$Z$$, $a$Z$$Z$a$, U&'Z' UESCAPE 'Z', 77.7, 'Z\' Z' /* Z /* Z */ Z */ -- Z";
        let dialect = Dialect { standard_strings: false, ..Dialect::default() };
        for end in 0..=sql.len() {
            let text = redact(&sql[..end], dialect);
            assert!(!text.contains(['Z', 'z', '7']), "{text}");
        }
    }
}
