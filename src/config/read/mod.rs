//! Merges the three sources into one tree that remembers where each value came from, and reads
//! typed settings out of it.

mod error;
mod file;
mod inputs;
mod section;
mod setting;
mod tree;

pub use error::{Error, Problem};
pub(super) use file::parse;
pub use inputs::{Flag, Inputs};
pub use section::{Effective, Section};
pub(super) use setting::choice;
pub use setting::{Setting, fingerprint};
pub use tree::{Node, Source, Table, Value};
