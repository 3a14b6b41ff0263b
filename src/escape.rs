//! Keeps a client's text from driving the terminal on which it is shown.

pub fn escape(text: &str) -> String {
    text.chars().map(|c| if needs_escape(c) { c.escape_default().to_string() } else { c.into() }).collect()
}

/// Escapes what JSON itself lets through, such as an 8-bit control. The value stays the same.
pub fn escape_json(json: &str) -> String {
    json.chars()
        .map(|c| if c != '\n' && needs_escape(c) { format!("\\u{:04x}", u32::from(c)) } else { c.into() })
        .collect()
}

/// Controls, and the marks that reorder the text around them.
fn needs_escape(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}
