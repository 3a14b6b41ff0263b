//! The kinds of value that settings have, beyond text and numbers.

mod address;
mod byte_size;
mod glob;
mod listen;
mod ranges;
mod secret;
mod socket_path;
mod timeout;
mod url;

pub use address::Address;
pub(super) use address::{ensure_servers, ensure_tcp};
pub use byte_size::ByteSize;
pub use glob::Glob;
pub(super) use listen::overlap;
pub use listen::{FileMode, Listen};
pub use ranges::Ranges;
pub use secret::Secret;
pub use socket_path::SocketPath;
pub use timeout::Timeout;
pub use url::HttpUrl;
pub(super) use url::server_url;

use super::read::{Node, Setting, Value};

/// A list, or one item without brackets.
fn one_or_more<T: Setting>(node: &Node) -> Result<Vec<T>, String> {
    match &node.value {
        Value::List(_) => Vec::parse(node),
        Value::Untyped(text) if text.contains(',') || text.is_empty() => Vec::parse(node),
        _ => Ok(vec![T::parse(node)?]),
    }
}
