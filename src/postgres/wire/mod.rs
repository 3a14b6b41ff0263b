//! Protocol 3.0, on bytes: text from a peer need not be UTF-8, and is never decoded.

pub mod backend;
mod frame;
pub mod frontend;
mod notice;
mod reader;
pub mod startup;
#[cfg(test)]
mod tests;

pub use frame::{Frame, HEADER, Malformed, frames, measure, write};
pub use notice::{Notice, SqlState};
pub use reader::{MAX_NAME, Reader, clip, number, text};
