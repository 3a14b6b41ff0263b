//! What riprap knows, across connections, that lets it find out what became of a lost commit and replay a lost transaction.

mod inquiry;
mod mark;
mod outcome;
mod run;

pub use inquiry::{Backend, Finding, Inquiry, NotCommitted};
pub use mark::Mark;
pub use outcome::{Hindrance, Outcome};
pub use run::Run;
