//! Connecting to a broker, and riprap's own connections to it.

mod arguments;
mod batch;
mod channels;
mod connection;
mod dial;
mod error;
mod login;
mod monitor;
mod stream;
mod subscription;
mod url;

pub use arguments::{Arguments, DeliveryLimits, QueueType, invalid_queue_arguments};
pub use connection::{BATCH, BATCH_BYTES, Confirm, Connection, Depth, Options};
pub use dial::{Dialler, KEEPALIVE};
pub use error::Error;
pub use login::{Login, Tuning};
pub use monitor::{Monitor, ResumeGuard};
pub use stream::FrameStream;
pub use subscription::{Settlement, Subscription};
pub use url::Url;
