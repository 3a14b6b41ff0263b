//! Goes through the parked messages that match a filter, and leaves the queue in order.

use std::io::{self, IsTerminal, Write};

use tokio::task::spawn_blocking;

use super::dead_letters::DeadLetters;
use super::filter::Filter;
use super::interrupt::Interrupt;
use super::progress::Progress;
use crate::amqp::Message;
use crate::amqp::broker::Connection;
use crate::amqp::parking::{RotationError, Scan};
use crate::cli::failure::Failure;
use crate::cli::terminal::note;

pub const RESTORING: &str = "put back in order";

#[derive(Clone, Copy, PartialEq)]
pub enum Matches {
    Keep,
    Remove,
}

/// Hands up to `limit` matching messages to `visit`, a batch at a time, until that returns `false`. A batch has been
/// settled by then, so a slow `visit` costs no message a delivery.
pub async fn visit(
    queue: &mut DeadLetters<'_>,
    filter: &Filter,
    limit: u32,
    matches: Matches,
    visit: impl AsyncFnMut(Vec<&Message>, &mut Progress) -> bool,
) -> Result<(), Failure> {
    if queue.lock().await? == 0 || limit == 0 {
        return Ok(());
    }
    let (connection, name, login) = queue.parts();
    let outcome = async {
        let scan = Scan::open(connection, name, login).await?;
        let pass = Pass { scan, filter, left: limit, matches, progress: Progress::if_slow() };
        pass.run(connection, visit).await
    };
    match outcome.await {
        Ok(true) => Ok(()),
        Ok(false) => Err(queue.failure("it was interrupted")),
        Err(error) => Err(queue.failure(error)),
    }
}

/// Writes each matching message to standard output.
pub async fn print(
    queue: &mut DeadLetters<'_>,
    filter: &Filter,
    limit: u32,
    mut format: impl FnMut(&Message) -> String,
) -> Result<(), Failure> {
    let mut printed = Ok(());
    let write = async |batch: Vec<&Message>, progress: &mut Progress| {
        if !batch.is_empty() && io::stdout().is_terminal() {
            progress.end_line();
        }
        let text: String = batch.into_iter().map(&mut format).collect();
        // On another thread, so that a signal is still handled while a pipe is full.
        let written = spawn_blocking(move || io::stdout().write_all(text.as_bytes())).await;
        printed = written.unwrap_or_else(|panic| Err(io::Error::other(panic)));
        printed.is_ok()
    };
    visit(queue, filter, limit, Matches::Keep, write).await.and(Failure::of_printing(printed))
}

pub async fn count(queue: &mut DeadLetters<'_>, filter: &Filter, limit: u32) -> Result<u32, Failure> {
    if filter.is_empty() {
        return Ok(queue.lock().await?.min(limit));
    }
    let mut count = 0;
    let add = async |batch: Vec<&Message>, _: &mut Progress| {
        count += batch.len() as u32;
        true
    };
    visit(queue, filter, limit, Matches::Keep, add).await?;
    Ok(count)
}

pub fn explain_delay_after_interrupt(progress: &mut Progress) {
    progress.end_line();
    note("interrupted; putting the queue back in order, which a second signal cuts short\n");
}

struct Pass<'a> {
    scan: Scan<'a>,
    filter: &'a Filter,
    /// How many more messages may match.
    left: u32,
    matches: Matches,
    progress: Progress,
}

impl Pass<'_> {
    /// Says whether it ran without being interrupted.
    async fn run(
        mut self,
        connection: &mut Connection,
        mut visit: impl AsyncFnMut(Vec<&Message>, &mut Progress) -> bool,
    ) -> Result<bool, RotationError> {
        let (interrupt, mut wants_more, mut is_interrupted) = (Interrupt::defer(), true, false);
        while self.left > 0 && !self.scan.is_done() && wants_more && !is_interrupted {
            let most = if self.filter.is_empty() { self.left } else { u32::MAX };
            let (mut kept, mut removed, mut found) = (Vec::new(), Vec::new(), Vec::new());
            for taken in self.scan.next(connection, most).await? {
                let is_match = self.left > 0 && self.filter.matches(&taken.1);
                self.left -= u32::from(is_match);
                if is_match && self.matches == Matches::Remove {
                    removed.push(taken);
                } else {
                    found.extend(is_match.then_some(kept.len()));
                    kept.push(taken);
                }
            }
            self.scan.keep(connection, &kept).await?;
            self.scan.remove(connection, &Vec::from_iter(removed.iter().map(|&(tag, _)| tag))).await?;
            let found = found.into_iter().filter_map(|index| kept.get(index)).chain(&removed);
            wants_more = visit(found.map(|(_, message)| message).collect(), &mut self.progress).await;
            self.progress.show(self.scan.progress(), "read");
            is_interrupted = interrupt.is_pending() && self.left > 0 && !self.scan.is_done();
        }
        if is_interrupted && self.scan.is_out_of_order() {
            explain_delay_after_interrupt(&mut self.progress);
        }
        self.scan.finish(connection, |done| self.progress.show(done, RESTORING)).await?;
        Ok(!is_interrupted)
    }
}
