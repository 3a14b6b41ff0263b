//! The grammar of SCRAM's messages: `name=value` attributes, in a fixed order, between commas.

use base64::{Engine, prelude::BASE64_STANDARD};

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum ScramError {
    #[error("the password is wrong")]
    WrongPassword,
    /// The client was told that there is no channel binding, although riprap offered it.
    #[error("SCRAM channel binding negotiation error")]
    Downgraded,
    /// The client saw another certificate than riprap's.
    #[error("SCRAM channel binding check failed")]
    OtherChannel,
    #[error("the SCRAM exchange failed: {0}")]
    Malformed(&'static str),
}

/// Takes the attribute `name` off the front of `message`, and gives its value.
pub fn take<'a>(message: &mut &'a [u8], name: u8) -> Option<&'a [u8]> {
    let value = message.strip_prefix(&[name, b'='])?;
    let (value, rest) = split_once(value, b',').unwrap_or((value, b""));
    *message = rest;
    Some(value)
}

pub fn take_nonce<'a>(message: &mut &'a [u8]) -> Option<&'a [u8]> {
    take(message, b'r').filter(|nonce| !nonce.is_empty() && nonce.iter().all(u8::is_ascii_graphic))
}

pub fn split_once(text: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    let mut parts = text.splitn(2, |&byte| byte == separator);
    Some((parts.next()?, parts.next()?))
}

pub fn encode(bytes: &[u8]) -> String {
    BASE64_STANDARD.encode(bytes)
}

pub fn decode(base64: &[u8]) -> Option<Vec<u8>> {
    BASE64_STANDARD.decode(base64).ok()
}
