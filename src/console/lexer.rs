//! Splits a query into statements and words. Unlike in SQL, a bare name keeps its case and may hold a hyphen or a dot.

#[derive(Debug, PartialEq)]
pub enum Token<'a> {
    Word(&'a str),
    /// In single or double quotes.
    Quoted(String),
}

impl Token<'_> {
    pub fn text(&self) -> &str {
        match self {
            Self::Word(word) => word,
            Self::Quoted(text) => text,
        }
    }

    pub fn is(&self, keyword: &str) -> bool {
        matches!(self, Self::Word(word) if word.eq_ignore_ascii_case(keyword))
    }
}

/// The statements that are not empty. The error names what was left open.
pub fn statements(query: &str) -> Result<Vec<Vec<Token<'_>>>, &'static str> {
    let (mut statements, mut tokens) = (Vec::new(), Vec::new());
    // psql passes on the byte-order mark of a script unless its own encoding is UTF-8.
    let mut rest = query.trim_start_matches('\u{feff}');
    loop {
        rest = rest.trim_start();
        if let Some(comment) = rest.strip_prefix("--") {
            rest = comment.trim_start_matches(|it| it != '\n' && it != '\r');
        } else if rest.starts_with("/*") {
            rest = after_comment(rest).ok_or("unterminated /* comment")?;
        } else if let Some(after) = rest.strip_prefix(';') {
            statements.push(std::mem::take(&mut tokens));
            rest = after;
        } else if let Some(quote) = rest.chars().next().filter(|it| matches!(it, '"' | '\'')) {
            let (text, after) = quoted(rest, quote).ok_or("unterminated quoted name or string")?;
            tokens.push(Token::Quoted(text));
            rest = after;
        } else if rest.is_empty() {
            statements.push(tokens);
            statements.retain(|tokens| !tokens.is_empty());
            return Ok(statements);
        } else {
            let (word, after) = word(rest);
            tokens.push(Token::Word(word));
            rest = after;
        }
    }
}

/// An equals sign is a word of its own.
fn word(text: &str) -> (&str, &str) {
    let ends_word = |(index, next): &(usize, char)| {
        let starts_comment = text.get(*index..).is_some_and(|rest| rest.starts_with("--") || rest.starts_with("/*"));
        next.is_whitespace() || matches!(next, ';' | '"' | '\'' | '=') || starts_comment
    };
    let end = text.char_indices().skip(1).find(|it| text.starts_with('=') || ends_word(it));
    end.and_then(|(index, _)| text.split_at_checked(index)).unwrap_or((text, ""))
}

/// A doubled quote stands for one.
fn quoted(text: &str, quote: char) -> Option<(String, &str)> {
    let (mut parts, mut rest) = (Vec::new(), text);
    while let Some(inside) = rest.strip_prefix(quote) {
        let (part, after) = inside.split_once(quote)?;
        parts.push(part);
        rest = after;
    }
    Some((parts.join(&quote.to_string()), rest))
}

/// Comments nest, as in Postgres.
fn after_comment(mut text: &str) -> Option<&str> {
    let mut depth = 0_usize;
    loop {
        if let Some(rest) = text.strip_prefix("/*") {
            (depth, text) = (depth + 1, rest);
        } else if let Some(rest) = text.strip_prefix("*/") {
            (depth, text) = (depth.checked_sub(1)?, rest);
            if depth == 0 {
                return Some(text);
            }
        } else {
            text = text.strip_prefix(|_| true)?;
        }
    }
}
