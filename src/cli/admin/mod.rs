//! The commands that talk to a running riprap, which passes them on to its peers.

mod control;
mod events;
mod status;
mod target;

use std::time::Duration;

pub use control::Reports;
pub use status::dead_letter_table;
pub use target::Target;

use super::failure::Failure;
use crate::admin::pause_span;

#[derive(clap::Subcommand)]
pub enum Action {
    /// Show what is up, what is down and what is waiting, on a replica and its peers
    Status {
        #[command(flatten)]
        target: Target,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Print the events of a replica and its peers as they happen
    Events {
        #[command(flatten)]
        target: Target,
        /// Start with the recent ones
        #[arg(long)]
        history: bool,
        /// Print a line of JSON for each
        #[arg(long)]
        json: bool,
    },
    /// Let transactions finish and hold new ones, on a replica and its peers
    Pause {
        #[command(flatten)]
        target: Target,
        /// End the pause after this long
        #[arg(long = "for", value_name = "DURATION", default_value = "60s", value_parser = pause_span)]
        span: Duration,
    },
    /// End a pause, on a replica and its peers
    Resume(Target),
    /// Have a replica and its peers read their settings again
    Reload(Target),
}

pub async fn act(action: &Action) -> Result<(), Failure> {
    match action {
        Action::Status { target, json } => status::status(&target.remote()?, *json).await,
        Action::Events { target, history, json } => events::events(&target.remote()?, *history, *json).await,
        Action::Pause { target, span } => control::pause(&target.remote()?, *span).await,
        Action::Resume(target) => control::resume(&target.remote()?).await,
        Action::Reload(target) => control::reload(&target.remote()?).await,
    }
}
