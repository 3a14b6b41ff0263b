//! Password normalisation (RFC 4013), with Postgres's departures from it.

use stringprep::tables;
use unicode_normalization::UnicodeNormalization;
use zeroize::Zeroizing;

/// The bytes that Postgres hashes for `password`: its normal form, or else the password itself.
pub fn saslprep(password: &[u8]) -> Zeroizing<Vec<u8>> {
    let normal = str::from_utf8(password).ok().and_then(normalize);
    Zeroizing::new(normal.map_or_else(|| password.to_vec(), String::into_bytes))
}

/// Postgres judges a password before normalising it and the RFC after, so they disagree on some
/// characters, and `stringprep::saslprep` would lock their users out.
fn normalize(password: &str) -> Option<String> {
    let mapped = password
        .chars()
        .map(|c| if tables::non_ascii_space_character(c) { ' ' } else { c })
        .filter(|&c| !tables::commonly_mapped_to_nothing(c));
    let mapped = Zeroizing::new(mapped.collect::<String>());
    let allowed = !mapped.is_empty() && !mapped.contains(prohibited) && has_one_direction(&mapped);
    allowed.then(|| mapped.nfkc().collect())
}

fn prohibited(c: char) -> bool {
    tables::ascii_control_character(c)
        || tables::non_ascii_control_character(c)
        || tables::private_use(c)
        || tables::non_character_code_point(c)
        || tables::inappropriate_for_plain_text(c)
        || tables::inappropriate_for_canonical_representation(c)
        || tables::change_display_properties_or_deprecated(c)
        || tables::tagging_character(c)
        || tables::unassigned_code_point(c)
}

/// RFC 3454, section 6.
fn has_one_direction(text: &str) -> bool {
    let right_to_left = tables::bidi_r_or_al;
    !text.contains(right_to_left)
        || (text.starts_with(right_to_left) && text.ends_with(right_to_left) && !text.contains(tables::bidi_l))
}
