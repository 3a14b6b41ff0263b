//! Finds words, and what may be the names of custom settings such as `app.tenant`, in any text.

use super::tokenizer::is_word;

/// Whether `word` is anywhere in `bytes`, in any letter case.
pub fn mentions(bytes: &[u8], word: &str) -> bool {
    bytes.windows(word.len()).any(|window| window.eq_ignore_ascii_case(word.as_bytes()))
}

/// Every run of words joined by dots, whatever quotes or comments it is in.
pub fn dotted_names(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    let is_part = |part: &[u8]| part.first().is_some_and(|first| !first.is_ascii_digit() && *first != b'$');
    let runs = bytes.split(|byte| !is_word(*byte) && *byte != b'.').map(trim);
    runs.filter(move |run| run.contains(&b'.') && run.split(|byte| *byte == b'.').all(is_part))
}

/// Drops a full stop, and the dollar quotes of `$q$a.b$q$`.
fn trim(run: &[u8]) -> &[u8] {
    let run = run.strip_suffix(b".").unwrap_or(run);
    let tag = run.strip_prefix(b"$").and_then(|rest| run.get(..memchr::memchr(b'$', rest)? + 2));
    // With AVX-512, `memcmp` is very slow for the dangling pointer of a default slice.
    let Some(tag) = tag else { return run };
    let run = run.strip_prefix(tag).unwrap_or(run);
    run.strip_suffix(tag).unwrap_or(run)
}
