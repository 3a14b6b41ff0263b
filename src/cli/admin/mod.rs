//! The commands that talk to a running riprap, which passes them on to its peers.

mod clients;
mod control;
mod events;
mod status;
mod target;
pub mod troubles;

use std::time::Duration;

pub use control::Reports;
pub use status::dead_letter_table;
pub use target::{Target, unanswered};

use super::failure::Failure;
use crate::admin::{database_name, pause_span};
use crate::health::clients::{Act, Filter};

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
    /// List the clients of a replica and its peers, with the longest holder of a connection or a message first
    Clients {
        #[command(flatten)]
        target: Target,
        /// Print JSON
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        filter: Box<Filter>,
    },
    /// End a client, on whichever replica it is, and roll its transaction back
    Kill {
        /// The client's id, from `riprap clients`
        id: u64,
        /// Only cancel its statement
        #[arg(long)]
        cancel: bool,
        #[command(flatten)]
        target: Target,
    },
    /// Let transactions finish and hold new ones, on a replica and its peers
    Pause {
        #[command(flatten)]
        database: Database,
        #[command(flatten)]
        target: Target,
        /// End the pause after this long
        #[arg(long = "for", value_name = "DURATION", default_value = "60s", value_parser = pause_span)]
        span: Duration,
    },
    /// End a pause, on a replica and its peers
    Resume {
        #[command(flatten)]
        database: Database,
        #[command(flatten)]
        target: Target,
    },
    /// Park the message that keeps killing a queue's consumer, when the status says that riprap will not
    Unblock {
        /// The queue's name
        queue: String,
        /// The queue's virtual host
        #[arg(long, default_value = "/")]
        vhost: String,
        #[command(flatten)]
        target: Target,
    },
    /// Have a replica and its peers read their settings again
    Reload(Target),
}

#[derive(clap::Args)]
#[group(multiple = false)]
pub struct Database {
    /// Only this database, by the name that clients use
    #[arg(value_name = "DATABASE", value_parser = database_name)]
    name: Option<String>,
    /// The same, as a flag
    #[arg(long, value_name = "NAME", value_parser = database_name)]
    database: Option<String>,
}

impl Database {
    fn name(&self) -> Option<&str> {
        self.name.as_deref().or(self.database.as_deref())
    }
}

pub async fn act(action: &Action) -> Result<(), Failure> {
    match action {
        Action::Status { target, json } => status::status(target, *json).await,
        Action::Events { target, history, json } => events::events(&target.remote()?, *history, *json).await,
        Action::Clients { target, json, filter } => clients::clients(&target.remote()?, filter, *json).await,
        Action::Kill { id, cancel, target } => {
            clients::kill(&target.remote()?, *id, if *cancel { Act::Cancel } else { Act::Kill }).await
        }
        Action::Pause { database, target, span } => control::pause(&target.remote()?, *span, database.name()).await,
        Action::Resume { database, target } => control::resume(&target.remote()?, database.name()).await,
        Action::Unblock { queue, vhost, target } => control::unblock(&target.remote()?, vhost, queue).await,
        Action::Reload(target) => control::reload(&target.remote()?).await,
    }
}
