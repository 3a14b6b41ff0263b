//! Past each limit comes a clear refusal, while other clients go on and riprap stays under a memory cap.

mod amqp;
mod hang_ups;
mod memory;
mod postgres;

use rlimit::Resource;

use crate::harness::Riprap;

/// An allocation past this ends riprap, and so fails the test.
fn capped(riprap: Riprap) -> Riprap {
    riprap.limit(Resource::DATA, 192 << 20);
    riprap
}
