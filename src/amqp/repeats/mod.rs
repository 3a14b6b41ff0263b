//! What riprap remembers about messages that come back, across connections.
//!
//! It is bounded and kept only in memory. Forgetting some of it costs a message more deliveries, and never loses one.

mod crash_count;
mod crashes;
mod departures;
mod digest;
mod hand_offs;
mod late_acks;

pub use crash_count::CrashCount;
pub use crashes::{Block, Crashes, HeldMessage, Suspect};
pub use departures::Departures;
pub use digest::{Digest, IdDigest};
pub use hand_offs::HandOffs;
pub use late_acks::{LateAcks, LostDelivery, Redelivery};

#[derive(Default)]
pub struct Repeats {
    pub crashes: Crashes,
    pub departures: Departures,
    pub hand_offs: HandOffs,
    pub late_acks: LateAcks,
}
