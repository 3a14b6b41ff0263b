//! `riprap dlq import`. It checks the whole input before it parks a message, so a bad line imports nothing.

use std::io::{self, BufRead, BufReader, IsTerminal, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;

use super::dead_letters::DeadLetters;
use super::interrupt::Interrupt;
use super::messages;
use super::progress::Progress;
use crate::amqp::Message;
use crate::amqp::broker::Connection;
use crate::amqp::parking::{Import, Spool, line};
use crate::cli::failure::Failure;
use crate::cli::terminal::{escape, note};

/// Enough for the largest message that RabbitMQ allows, 512 MiB, in base64.
const MAX_LINE: u64 = 768 << 20;
/// The input is read no further after this many bad lines.
const MAX_PROBLEMS: usize = 20;

pub async fn import(queue: &mut DeadLetters<'_>) -> Result<(), Failure> {
    let (target, name) = (queue.target(), queue.name().to_owned());
    if io::stdin().is_terminal() {
        note("reading JSON lines from standard input, up to Ctrl-D\n");
    }
    // A byte-order mark says how the text is encoded: PowerShell writes UTF-16.
    let input = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(io::stdin().lock());
    let mut spool = read(BufReader::new(input), queue.parts().0)?;
    let (mut imported, mut outcome) = (0, Ok(()));
    if !spool.is_empty() {
        queue.declare_if_missing().await?;
        queue.lock().await?;
        queue.mention_backups();
        let (interrupt, (connection, queue, login)) = (Interrupt::defer(), queue.parts());
        let import = Import::new(connection, queue, login).await;
        let mut import = import.map_err(|error| Failure::runtime(format!("import into {name}"), error))?;
        outcome = park(&mut import, connection, &mut spool, &interrupt).await;
        imported = import.imported();
        if let Some(backup) = import.finish() {
            outcome = outcome.map_err(|why| format!("{why}; the messages that it may have dropped are in {backup}"));
        }
    }
    target.report("imported", imported, &format!("Imported {} into {name}.", messages(imported)))?;
    outcome.map_err(|why| Failure::runtime(format!("finish importing into {name}"), why))
}

/// The messages, each with its line's number.
fn read(mut input: impl BufRead, connection: &Connection) -> Result<Spool, Failure> {
    let (mut spool, mut problems, mut text) = (Spool::default(), Vec::new(), Vec::new());
    for number in 1.. {
        text.clear();
        let size = input.by_ref().take(MAX_LINE).read_until(b'\n', &mut text);
        let size = size.map_err(|error| Failure::runtime("read standard input", error))?;
        if size as u64 == MAX_LINE {
            problems.push(Failure::runtime(format!("import line {number}"), "it is longer than any message"));
        }
        if size == 0 || size as u64 == MAX_LINE || problems.len() == MAX_PROBLEMS {
            break;
        }
        let fits = |it: &Message| connection.check_header(it.header()).map_err(|error| error.to_string());
        match line::read(&text).and_then(|message| message.iter().try_for_each(fits).map(|()| message)) {
            Ok(Some(message)) => spool.push(number, &message).map_err(|error| Failure::runtime("import", error))?,
            Ok(None) => {}
            Err(why) => problems.push(Failure::runtime(format!("import line {number}"), escape(&why))),
        }
    }
    if !problems.is_empty() {
        problems.push(Failure::runtime("import", "the input has bad lines, so nothing was imported"));
    }
    Failure::check_none(problems.into_iter()).map(|()| spool)
}

/// An error says why it stopped, and which lines are left.
async fn park(
    import: &mut Import<'_>,
    connection: &mut Connection,
    spool: &mut Spool,
    interrupt: &Interrupt,
) -> Result<(), String> {
    let (total, mut progress) = (spool.len() as u32, Progress::logged());
    let why = loop {
        if spool.is_empty() {
            return Ok(());
        } else if interrupt.is_pending() {
            break "it was interrupted".into();
        }
        match import.step(connection, spool).await {
            Ok(()) => progress.show((import.imported(), total), "confirmed"),
            Err(error) => break error.to_string(),
        }
    };
    let unconfirmed = Vec::from_iter(import.unconfirmed().iter().map(u64::to_string)).join(", ");
    let unconfirmed = (!unconfirmed.is_empty()).then(|| format!("the broker did not confirm line {unconfirmed}"));
    let next = spool.take(1).ok().and_then(|mut next| next.pop());
    let unsent = next.map(|(number, _)| format!("nothing was sent from line {number} on"));
    Err(Vec::from_iter([why].into_iter().chain(unconfirmed).chain(unsent)).join("; "))
}
