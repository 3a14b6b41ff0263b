//! Sockets and what surrounds them, for any protocol.

mod accept;
mod buffer;
pub mod http;
mod mailbox;
mod socket;
mod stream;
mod timer;
pub mod tls;

pub use accept::{PendingLogin, accept};
pub use buffer::Buffer;
pub use mailbox::Mailbox;
pub use socket::{has_hung_up, listen, resolve, retune, tune, tune_for_stalls};
pub use stream::Stream;
pub use timer::{Timer, holding, until, within};
