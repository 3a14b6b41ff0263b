//! One run of a server, from a start, a recovery or a promotion until the next.

use super::Mark;

/// All connections to one run share one `Arc<Run>`, so runs are compared by address.
#[derive(Debug, Default)]
pub struct Run {}

impl Run {
    /// Some connection has read `mark`.
    pub fn observe(&self, _mark: &Mark) {}

    /// A client has been told of a commit that may have written. It has no mark if riprap could not read one.
    pub fn acknowledged(&self, _mark: Option<&Mark>) {}
}
