//! Sockets and what surrounds them, for any protocol.

mod alarm;
mod buffer;
mod mailbox;
mod socket;
mod stream;
pub mod tls;

pub use alarm::{Alarm, until};
pub use buffer::Buffer;
pub use mailbox::Mailbox;
pub use socket::{listen, tune};
pub use stream::Stream;
