//! Sockets and what surrounds them, for any protocol.

mod accept;
mod alarm;
mod buffer;
pub mod http;
mod mailbox;
mod socket;
mod stream;
pub mod tls;

pub use accept::{Stranger, accept};
pub use alarm::{Alarm, until};
pub use buffer::Buffer;
pub use mailbox::Mailbox;
pub use socket::{listen, resolve, retune, tune, tune_for_stalls};
pub use stream::Stream;
