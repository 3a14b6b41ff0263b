//! What riprap knows, across connections, that lets it find out what became of a lost commit and replay a lost transaction.

mod acknowledged;
pub mod generated;
mod inquiry;
mod mark;
mod outcome;
mod overlap;
mod reading;
mod run;
mod runs;
mod start;
mod synchronous_commit;
#[cfg(test)]
pub mod tests;
mod verdict;

pub use inquiry::{Backend, Finding, Inquiry, NotCommitted};
pub use mark::Mark;
pub use outcome::{Hindrance, Outcome};
pub use reading::Reading;
pub use run::Run;
pub use runs::Runs;
pub use start::Start;
pub use synchronous_commit::SynchronousCommit;
pub use verdict::{Evidence, Process, Status, Verdict, judge};
