//! `riprap dlq purge`.

use std::io;

use super::dead_letters::DeadLetters;
use super::filter::Filter;
use super::messages;
use super::progress::Progress;
use super::read::{self, Matches};
use crate::amqp::Message;
use crate::cli::failure::Failure;
use crate::cli::terminal::note;

#[derive(clap::Args)]
#[group(id = "purge")]
pub struct Options {
    /// Do not ask first
    #[arg(long)]
    yes: bool,
    /// Only print how many would be deleted
    #[arg(long)]
    dry_run: bool,
}

pub async fn purge(queue: &mut DeadLetters<'_>, filter: &Filter, options: &Options) -> Result<(), Failure> {
    let (target, name, mut limit) = (queue.target(), queue.name().to_owned(), u32::MAX);
    if options.dry_run || !options.yes {
        limit = read::count(queue, filter, limit).await?;
        if options.dry_run {
            return target.report("would_purge", limit, &format!("Would purge {} from {name}.", messages(limit)));
        }
        // The answer may be long in coming.
        queue.unlock().await?;
        if limit > 0 && !confirm(format!("Delete {} in {name}?", messages(limit))).await {
            return Err(Failure::runtime("purge", "it was not confirmed; answer y, or pass --yes"));
        }
    }
    let mut purged = 0;
    let outcome = if limit == 0 { Ok(()) } else { remove(queue, filter, limit, &mut purged).await };
    if outcome.is_ok() || purged > 0 {
        target.report("purged", purged, &format!("Purged {} from {name}.", messages(purged)))?;
    }
    outcome
}

/// Messages that were parked after the question are beyond the `limit`, and stay.
async fn remove(queue: &mut DeadLetters<'_>, filter: &Filter, limit: u32, purged: &mut u32) -> Result<(), Failure> {
    let count = queue.lock().await?;
    if count == 0 {
        return Ok(());
    } else if filter.is_empty() && count <= limit {
        let (connection, name, _) = queue.parts();
        let outcome = connection.purge(name).await;
        *purged = outcome.map_err(|error| Failure::runtime(format!("purge {}", queue.name()), error))?;
        return Ok(());
    }
    let add = async |batch: Vec<&Message>, _: &mut Progress| {
        *purged += batch.len() as u32;
        true
    };
    read::visit(queue, filter, limit, Matches::Remove, add).await
}

async fn confirm(question: String) -> bool {
    note(&format!("{question} [y/N] "));
    let reply = tokio::task::spawn_blocking(|| io::stdin().lines().next()?.ok()).await;
    reply.ok().flatten().is_some_and(|reply| ["y", "yes"].contains(&reply.trim().to_lowercase().as_str()))
}
