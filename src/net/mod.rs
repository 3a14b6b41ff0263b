//! Sockets and what surrounds them, for any protocol.

mod accept;
pub mod accounts;
mod activation;
mod address;
mod buffer;
pub mod hosts;
pub mod http;
mod incoming;
mod listener;
mod mailbox;
pub mod proxy;
mod socket;
mod socket_file;
mod stream;
pub mod takeover;
mod tcp;
mod timer;
pub mod tls;

pub use accept::{PendingLogin, accept};
pub use activation::Activated;
pub use address::{ClientAddress, ServerAddress};
pub use buffer::Buffer;
pub use incoming::Incoming;
pub use listener::{Listener, ListenerId};
pub use mailbox::Mailbox;
pub use socket::Socket;
pub use socket_file::Access;
pub use stream::Stream;
pub use tcp::{resolve, tune, tune_for_stalls};
pub use timer::{Timer, holding, until, within};
