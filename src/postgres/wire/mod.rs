//! Protocol 3.0, on bytes: text from a peer need not be UTF-8, and is never decoded.

pub mod backend;
mod frame;
pub mod frontend;
mod notice;
mod reader;
pub mod startup;

pub use frame::{Frame, HEADER, Malformed, frames, measure, write};
pub use notice::{Notice, SqlState};
pub use reader::Reader;

/// The server cuts every name to this many bytes.
pub const MAX_NAME: usize = 63;

/// `name` as the server would keep it.
pub fn clip(name: &[u8]) -> &[u8] {
    name.get(..MAX_NAME).unwrap_or(name)
}

/// A peer's bytes, for a message or a log.
pub fn text(bytes: &[u8]) -> std::borrow::Cow<'_, str> {
    String::from_utf8_lossy(bytes)
}
