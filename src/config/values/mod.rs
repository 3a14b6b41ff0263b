//! The kinds of value that settings have, beyond text and numbers.

mod address;
mod byte_size;
mod glob;
mod secret;
mod socket_path;
mod timeout;
mod url;

pub use address::Address;
pub(super) use address::{ensure_servers, ensure_tcp};
pub use byte_size::ByteSize;
pub use glob::Glob;
pub use secret::Secret;
pub use socket_path::SocketPath;
pub use timeout::Timeout;
pub use url::HttpUrl;
pub(super) use url::server_url;
