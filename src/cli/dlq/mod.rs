//! `riprap dlq`: the commands that find, read, replay, delete and mend parked messages.

mod dead_letters;
mod filter;
mod import;
mod interrupt;
mod list;
mod peek;
mod progress;
mod purge;
mod read;
mod replay;
mod summary;
mod target;
mod through_riprap;

use dead_letters::DeadLetters;
use filter::Filter;
use target::Target;

use super::admin;
use super::failure::Failure;
use crate::amqp::parking::line;

const THROUGH_RIPRAP: &str =
    "Have the riprap with this admin listener replay them all, as the queue's consumer, in place of using --url";

#[derive(clap::Subcommand)]
pub enum Action {
    /// Show the dead-letter queues that a running riprap and its peers know of, with their depth and age
    List {
        #[command(flatten)]
        target: admin::Target,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    #[command(flatten)]
    OnQueue(Box<QueueAction>),
}

#[derive(clap::Subcommand)]
pub enum QueueAction {
    /// Print how many messages are parked
    Count(Target),
    /// Count the parked messages by reason, cause and routing key
    Summary {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        filter: Filter,
    },
    /// Show the oldest parked messages, and leave them there
    Peek {
        #[command(flatten)]
        target: Target,
        /// Show at most this many
        #[arg(long, value_name = "N", default_value_t = 10)]
        limit: u32,
        #[command(flatten)]
        filter: Filter,
    },
    /// Move the parked messages back to their queue
    #[command(
        mut_arg("url", |url| url.required(false).required_unless_present("admin")),
        mut_arg("admin", |admin| admin.help(THROUGH_RIPRAP).conflicts_with_all(["from", "ca", "replay", "Filter"]))
    )]
    Replay {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        riprap: admin::Target,
        /// With --admin, the queue's virtual host [default: /]
        #[arg(long, value_name = "NAME", requires = "admin")]
        vhost: Option<String>,
        #[command(flatten)]
        options: replay::Options,
        #[command(flatten)]
        filter: Filter,
    },
    /// Delete the parked messages
    Purge {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        options: purge::Options,
        #[command(flatten)]
        filter: Filter,
    },
    /// Write the parked messages to standard output as JSON lines, and leave them there
    Export {
        #[command(flatten)]
        target: Target,
        /// Write at most this many
        #[arg(long, value_name = "N")]
        limit: Option<u32>,
        #[command(flatten)]
        filter: Filter,
    },
    /// Park the messages on standard input, which are JSON lines as export writes them
    Import(Target),
}

pub async fn act(action: &Action) -> Result<(), Failure> {
    match action {
        Action::List { target, json } => list::list(&target.remote()?, *json).await,
        Action::OnQueue(action) => match &**action {
            QueueAction::Replay { target, riprap, vhost, .. } if riprap.has_address() => {
                through_riprap::replay(riprap, vhost.as_deref(), target).await
            }
            action => act_on_queue(action).await,
        },
    }
}

async fn act_on_queue(action: &QueueAction) -> Result<(), Failure> {
    use QueueAction::{Count, Export, Import, Peek, Purge, Replay, Summary};
    let (Count(target)
    | Summary { target, .. }
    | Peek { target, .. }
    | Replay { target, .. }
    | Purge { target, .. }
    | Export { target, .. }
    | Import(target)) = action;
    if matches!(action, Replay { .. }) && target.dead_letter_queue()? == target.queue() {
        return Err(Failure::settings("--from is QUEUE itself; name its dead-letter queue"));
    }
    let mut queue = DeadLetters::open(target).await?;
    let outcome = match action {
        Count(_) => queue.count_now().await.and_then(|count| target.report("count", count, &count.to_string())),
        Summary { filter, .. } => summary::summary(&mut queue, filter).await,
        Peek { limit, filter, .. } => peek::peek(&mut queue, filter, *limit).await,
        Replay { options, filter, .. } => replay::replay(&mut queue, filter, options).await,
        Purge { options, filter, .. } => purge::purge(&mut queue, filter, options).await,
        Export { limit, filter, .. } => read::print(&mut queue, filter, limit.unwrap_or(u32::MAX), line::write).await,
        Import(_) => import::import(&mut queue).await,
    };
    outcome.and(queue.close().await)
}

fn messages(count: u32) -> String {
    format!("{count} message{}", if count == 1 { "" } else { "s" })
}
