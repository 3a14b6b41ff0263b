//! The parts of a session's state. Each owns one concern, and none sends anything.

mod audit;
mod literal;
mod owed;
mod portals;
mod prepared;
mod reported;
mod request;
mod settings;
mod statement;
mod statements;
mod suspicion;

pub use audit::{Audit, restoration};
pub use literal::literal;
pub use owed::{Debt, Ends, Owed, Purpose};
pub use portals::Portals;
pub use prepared::{Prepared, ServerName};
pub use reported::Reported;
pub use request::{Attempt, Request, Requests};
pub use settings::Settings;
pub use statement::Statement;
pub use statements::{Change, Pending, Statements};
pub use suspicion::Suspicion;
