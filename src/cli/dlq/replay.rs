//! `riprap dlq replay`.

use std::num::NonZeroU32;

use super::dead_letters::DeadLetters;
use super::filter::Filter;
use super::interrupt::Interrupt;
use super::messages;
use super::progress::Progress;
use super::read::{self, RESTORING};
use crate::amqp::broker::Connection;
use crate::amqp::parking::{Replay, ReplayError, ReplayOptions};
use crate::cli::failure::Failure;
use crate::cli::terminal::note;

#[derive(clap::Args)]
#[group(id = "replay")]
pub struct Options {
    /// Move at most this many
    #[arg(long, value_name = "N")]
    limit: Option<u32>,
    /// Move at most this many a second
    #[arg(long, value_name = "N")]
    rate: Option<NonZeroU32>,
    /// Leave the parked copies where they are
    #[arg(long)]
    keep: bool,
    /// Publish without checking for room: QUEUE has no length limit, or is far below it
    #[arg(long)]
    has_room: bool,
    /// Only print how many would be moved
    #[arg(long)]
    dry_run: bool,
}

pub async fn replay(queue: &mut DeadLetters<'_>, filter: &Filter, options: &Options) -> Result<(), Failure> {
    let (target, from, limit) = (queue.target(), queue.name().to_owned(), options.limit.unwrap_or(u32::MAX));
    let to = target.queue();
    if options.dry_run {
        if !queue.has_source().await? {
            return Err(Failure::runtime(format!("replay to {to}"), ReplayError::NoQueue));
        }
        let count = read::count(queue, filter, limit).await?;
        return target.report("would_replay", count, &format!("Would replay {} from {from} to {to}.", messages(count)));
    }
    let total = queue.lock().await?.min(limit);
    queue.mention_backups();
    let (connection, _, login) = queue.parts();
    let options = ReplayOptions {
        from: from.as_bytes(),
        to: to.as_bytes(),
        login,
        selects: &|message| filter.matches(message),
        limit,
        keep: options.keep,
        has_room: options.has_room,
        rate: options.rate,
        is_automatic: false,
    };
    let (mut replayed, mut outcome) = (0, Ok(true));
    if total > 0 {
        outcome = async {
            let mut replay = Replay::new(connection, options).await?;
            let outcome = run(&mut replay, connection, filter.is_empty().then_some(total)).await;
            replayed = replay.replayed();
            if replay.displaced() > 0 {
                note(&format!("parked {} that left {to} as it filled\n", messages(replay.displaced())));
            }
            outcome
        }
        .await;
    }
    target.report("replayed", replayed, &format!("Replayed {} from {from} to {to}.", messages(replayed)))?;
    let doing = format!("replay the rest to {to}");
    match outcome {
        Ok(true) => Ok(()),
        Ok(false) => Err(Failure::runtime(doing, "it was interrupted")),
        Err(error) => Err(Failure::runtime(doing, error)),
    }
}

/// Says whether it ran without being interrupted. With a filter, the `total` to replay is not known.
async fn run(replay: &mut Replay<'_>, connection: &mut Connection, total: Option<u32>) -> Result<bool, ReplayError> {
    let (interrupt, mut progress, mut outcome) = (Interrupt::defer(), Progress::logged(), Ok(()));
    while !replay.is_done() && outcome.is_ok() && !interrupt.is_pending() {
        outcome = replay.step(connection).await;
        match total {
            Some(total) => progress.show((replay.replayed(), total), "confirmed"),
            None => progress.show(replay.progress(), &format!("read, {} confirmed", replay.replayed())),
        }
    }
    let is_done = replay.is_done();
    if interrupt.is_pending() && replay.is_out_of_order() {
        read::explain_delay_after_interrupt(&mut progress);
    }
    drop(progress);
    let mut progress = Progress::if_slow();
    replay.finish(connection, outcome, |done| progress.show(done, RESTORING)).await?;
    Ok(is_done)
}
