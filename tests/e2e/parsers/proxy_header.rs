//! A PROXY header means the same however it is split over packets, and whatever follows it.

use riprap::net::proxy::{Parsed, parse};

pub fn check(input: &[u8]) {
    let whole = parse(input);
    let Parsed::Header { length, .. } = whole else { return };
    assert_eq!(parse(&input[..length]), whole);
    (0..length).for_each(|end| assert_eq!(parse(&input[..end]), Parsed::Partial));
}
