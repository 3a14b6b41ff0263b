//! The `key=value` pairs of an entry in `[databases]` or `[users]`.

use super::entry::{Entry, Error};
use super::parameters::Parameters;

/// What libpq takes and PgBouncer does not, so that an error may name it.
const LIBPQ_ONLY: [&str; 10] = [
    "sslmode",
    "sslrootcert",
    "sslcert",
    "sslkey",
    "hostaddr",
    "options",
    "connect_timeout",
    "target_session_attrs",
    "channel_binding",
    "service",
];
/// Their values are never printed, or are SQL.
const FREE_TEXT: [&str; 3] = ["password", "connect_query", "auth_query"];

pub(super) fn parse(entry: &Entry, keys: &[&'static str]) -> Result<Parameters, Error> {
    let (mut parameters, mut rest, place) = (Parameters::default(), entry.text().trim_start(), entry.place());
    if rest.starts_with("postgres://") || rest.starts_with("postgresql://") {
        return Err(place.error("PgBouncer takes no URL; write host=HOST port=PORT dbname=NAME"));
    } else if rest.starts_with(['"', '\'']) {
        return Err(place.error("write the parameters without quotes around them all"));
    }
    for nth in 1.. {
        if rest.is_empty() || rest.starts_with([';', '#']) {
            break;
        }
        let error = |cause: &str| place.error(format!("parameter {nth} {cause}"));
        let (name, tail) = rest.split_at(rest.find(|c: char| c == '=' || c.is_whitespace()).unwrap_or(rest.len()));
        let tail = tail.trim_start().strip_prefix('=').filter(|_| !name.is_empty());
        let tail = tail.ok_or_else(|| error("is not key=value; put a value that has spaces in single quotes"))?;
        let key = keys.iter().find(|key| key.eq_ignore_ascii_case(name)).ok_or_else(|| error(&unknown(name, keys)))?;
        let (value, tail) =
            value(tail.trim_start(), *key == "password").ok_or_else(|| error("has a quote that is not closed"))?;
        let swallows_next = value.split_once('=').is_some_and(|(next, _)| keys.contains(&next));
        if value.is_empty() || (swallows_next && !FREE_TEXT.contains(key)) {
            return Err(place.error(format!("{key} has no value; give it one, or leave it out")));
        } else if value.contains('=') && value.to_ascii_lowercase().contains("password") && !FREE_TEXT.contains(key) {
            return Err(place.error(format!("{key} runs into the password; put a space between the parameters")));
        }
        parameters.set(Entry::new(place.clone(), *key, value));
        rest = tail.trim_start();
    }
    Ok(parameters)
}

/// The value at the start of `text`, and what follows it. A no-break space ends a value as a space does, unless
/// it `is_password`.
fn value(text: &str, is_password: bool) -> Option<(String, &str)> {
    let ends = |c: char| if is_password { c.is_ascii_whitespace() } else { c.is_whitespace() };
    if text.starts_with('\'') {
        return unquote(text, '\'');
    }
    let (value, rest) = text.split_at(text.find(ends).unwrap_or(text.len()));
    Some((value.to_owned(), rest))
}

/// What stands between the quotes at the start of `text`, and what follows. Inside them, a doubled quote is one.
pub(super) fn unquote(text: &str, quote: char) -> Option<(String, &str)> {
    let (mut value, mut rest) = (String::new(), text.strip_prefix(quote)?);
    loop {
        let (part, tail) = rest.split_once(quote)?;
        value.push_str(part);
        let Some(tail) = tail.strip_prefix(quote) else { return Some((value, tail)) };
        value.push(quote);
        rest = tail;
    }
}

/// The name may be the second word of a password, so only names from these lists are repeated.
fn unknown(name: &str, keys: &[&str]) -> String {
    let is_near = |key: &&&str| strsim::normalized_damerau_levenshtein(name, key) >= 0.75;
    match (LIBPQ_ONLY.iter().find(|key| key.eq_ignore_ascii_case(name)), keys.iter().find(is_near)) {
        (Some(key), _) => format!("is {key}, which PgBouncer does not take here"),
        (None, Some(key)) => format!("is unknown; did you mean {key}?"),
        (None, None) => format!("is unknown; the parameters here are {}", keys.join(", ")),
    }
}
