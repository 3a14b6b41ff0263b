//! Passing listening sockets from a running riprap to its successor.
//!
//! A riprap has an abstract Unix socket named for each of its listeners, so the successor needs no setting to find it.
//! Each side checks that the other runs as the same user. The two may be of different versions, so the exchange must
//! stay compatible:
//!
//! 1. The predecessor sends a [`Reply`] as JSON. Its length comes first, and carries the descriptors.
//! 2. The successor begins to accept, and sends [`READY`]. If it hangs up instead, the predecessor goes on as before.
//! 3. The predecessor stops accepting, frees the names, and hangs up.

mod cancels;
mod channel;
mod predecessor;
mod successor;

pub use cancels::{CancelListener, CancelSockets};
pub use predecessor::Predecessor;
use serde::{Deserialize, Serialize};
pub use successor::{Successor, TakeoverListener};

use super::ListenerId;

const READY: u8 = b'R';

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Reply {
    Offer {
        /// One for each descriptor, in order.
        listeners: Vec<Offered>,
        /// Where the predecessor, and its own predecessors, take cancel requests.
        cancel_sockets: Vec<String>,
    },
    Refusal(String),
}

#[derive(Serialize, Deserialize)]
struct Offered {
    id: ListenerId,
    is_from_systemd: bool,
}

fn socket_name(listener: &ListenerId) -> String {
    format!("riprap/takeover/{}", listener.as_str())
}
