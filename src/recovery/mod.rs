//! Sweeps for stuck jobs. Replicas agree on nothing: the row lock that `claim` takes is why each
//! job is recovered once.
//!
//! | Module | Job |
//! |---|---|
//! | `sweeper` | Keeps one `[[recovery]]` running, and reports on it |
//! | `rota` | Says when the next sweep and the next dial are due, without I/O |
//! | `sweep` | One pass: finds the jobs, then claims and fixes each |
//! | `plan` | A `[[recovery]]`, checked as far as it can be without a server |
//! | `session`, `database`, `url` | A connection on which every wait is bounded, and how it is made |

mod database;
mod plan;
mod rota;
mod session;
mod sweep;
mod sweeper;
mod url;

pub use database::Database;
pub use plan::Plan;
pub use session::{Fault, Session};
pub use sweep::{Job, Outcome, Sweep, Tally};
pub use sweeper::{Status, Sweeper};
