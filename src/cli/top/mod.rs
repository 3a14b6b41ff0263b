//! `riprap top`: a live view of a replica and its peers.

mod screen;
mod sections;
mod selection;
mod snapshot;

use std::io::{self, IsTerminal};
use std::time::Duration;
use std::{env, thread};

use futures_util::future::{BoxFuture, FutureExt, pending};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event};
use selection::{Command, Selection};
use serde_json::Value;
use snapshot::Snapshot;
use tokio::signal::unix::SignalKind;
use tokio::sync::{mpsc, watch};
use tokio::time::interval;

use super::admin::{Target, troubles};
use super::failure::Failure;
use super::runtime::signal;
use super::terminal::{escape, print, text};
use crate::admin::kill_call;
use crate::health::clients::Act;
use crate::health::peers::Remote;

/// Keeps the time since the last answer current.
const REDRAW: Duration = Duration::from_secs(1);

pub async fn top(target: &Target) -> Result<(), Failure> {
    let remote = target.remote()?;
    let first = Snapshot::first(&remote).await?;
    if !io::stdout().is_terminal() || env::var_os("TERM").is_some_and(|term| term == "dumb") {
        let first = first.with_stored_events(&remote).await;
        let tables = sections::all(&first).into_iter().flat_map(|section| section.lines());
        let lines = troubles::describe(first.status(), &target.flags(&remote)).into_iter().chain(tables);
        return print(&lines.map(|line| line + "\n").collect::<String>());
    }
    let signals = [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::quit()].map(signal);
    let [Ok(mut interrupt), Ok(mut terminate), Ok(mut quit)] = signals else {
        return Failure::check_none(signals.into_iter().filter_map(Result::err));
    };
    let snapshots = watch::Sender::new(first);
    let outcome = match ratatui::try_init() {
        Ok(mut terminal) => tokio::select! {
            outcome = interact(&mut terminal, &remote, snapshots.subscribe()) => outcome,
            never = snapshot::keep_current(&remote, &snapshots) => match never {},
            _ = interrupt.recv() => Ok(()),
            _ = terminate.recv() => Ok(()),
            _ = quit.recv() => Ok(()),
        },
        Err(error) => Err(error),
    };
    outcome.and(ratatui::try_restore()).map_err(|error| Failure::runtime("use the terminal", error))
}

/// Ends when the operator quits.
async fn interact(
    terminal: &mut DefaultTerminal,
    remote: &Remote,
    mut snapshots: watch::Receiver<Snapshot>,
) -> io::Result<()> {
    let (mut input, mut selection, mut redraws) = (read_input(), Selection::default(), interval(REDRAW));
    let mut acting: BoxFuture<String> = pending().boxed();
    loop {
        terminal.draw(|frame| screen::draw(frame, &remote.url, &snapshots.borrow(), &selection))?;
        tokio::select! {
            _ = snapshots.changed() => {}
            _ = redraws.tick() => {}
            outcome = &mut acting => {
                selection.report(outcome);
                acting = pending().boxed();
            }
            event = input.recv() => {
                // Any other event, such as a resize, needs only a redraw.
                let Some(key) = event.ok_or(io::ErrorKind::UnexpectedEof)??.as_key_press_event() else { continue };
                match selection.press(key, &Vec::from_iter(snapshots.borrow().holders())) {
                    Some(Command::Quit) => return Ok(()),
                    Some(Command::Act(id, act)) => acting = act_on(remote, id, act).boxed(),
                    None => {}
                }
            }
        }
    }
}

/// Reading blocks, so it has a thread, which ends with the process.
fn read_input() -> mpsc::Receiver<io::Result<Event>> {
    let (sender, receiver) = mpsc::channel(1);
    thread::spawn(move || while sender.blocking_send(event::read()).is_ok() {});
    receiver
}

/// Says what came of it.
async fn act_on(remote: &Remote, id: u64, act: Act) -> String {
    match remote.call(&kill_call(id, act)).await.map(Value::from) {
        Ok(report) if !report["error"].is_null() => text(&report["error"]),
        Ok(_) if act == Act::Kill => format!("Ended client {id}."),
        Ok(_) => format!("Cancelled the statement of client {id}."),
        Err(why) => escape(&format!("No answer about client {id}: {why}")),
    }
}
