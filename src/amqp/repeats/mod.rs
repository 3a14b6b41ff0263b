//! What riprap remembers about messages that come back, across connections.
//!
//! It is bounded and kept only in memory. Forgetting some of it costs a message more deliveries, and never loses one.

mod crashes;
mod digest;
mod hand_offs;
mod late_acks;

pub use crashes::{Crashes, HeldMessage, Suspect};
pub use digest::{Digest, IdDigest};
pub use hand_offs::HandOffs;
pub use late_acks::{LateAcks, Receipt, Redelivery};

#[derive(Default)]
pub struct Repeats {
    pub crashes: Crashes,
    pub hand_offs: HandOffs,
    pub late_acks: LateAcks,
}
