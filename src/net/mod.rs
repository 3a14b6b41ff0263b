//! Sockets and what surrounds them, for any protocol.

mod accept;
pub mod accounts;
mod address;
mod buffer;
pub mod hosts;
pub mod http;
mod mailbox;
mod socket;
mod stream;
mod tcp;
mod timer;
pub mod tls;

pub use accept::{PendingLogin, accept};
pub use address::{ClientAddress, ServerAddress};
pub use buffer::Buffer;
pub use mailbox::Mailbox;
pub use socket::Socket;
pub use stream::Stream;
pub use tcp::{listen, resolve, tune, tune_for_stalls};
pub use timer::{Timer, holding, until, within};
