//! A command's progress on standard error: a bar on a terminal, and for some commands a line a second elsewhere.

use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use crate::cli::terminal::note;

const LINE_INTERVAL: Duration = Duration::from_secs(1);
const BAR_INTERVAL: Duration = Duration::from_millis(100);
const BAR_WIDTH: u64 = 30;

pub struct Progress {
    style: Style,
    /// When to write next.
    due: Instant,
    /// The width of the bar and its text, which the next one must cover.
    width: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Style {
    Bar,
    Lines,
    Hidden,
}

impl Progress {
    /// For a command that moves messages.
    pub fn logged() -> Self {
        let style = if io::stderr().is_terminal() { Style::Bar } else { Style::Lines };
        Self { style, due: Instant::now(), width: 0 }
    }

    /// For a command that reads. It shows only on a terminal, and only if the command takes a while.
    pub fn if_slow() -> Self {
        let style = if io::stderr().is_terminal() { Style::Bar } else { Style::Hidden };
        Self { style, due: Instant::now() + LINE_INTERVAL, width: 0 }
    }

    pub fn show(&mut self, (done, total): (u32, u32), what: &str) {
        let now = Instant::now();
        let is_last = done == total && (self.width > 0 || self.style == Style::Lines);
        if self.style == Style::Hidden || self.style == Style::Lines && done == 0 || now < self.due && !is_last {
            return;
        }
        if self.style == Style::Lines {
            self.due = now + LINE_INTERVAL;
            return note(&format!("{done}/{total} {what}\n"));
        }
        let filled = "#".repeat((BAR_WIDTH * u64::from(done.min(total)) / u64::from(total.max(1))) as usize);
        let line = format!("[{filled:-<0$}] {done}/{total} {what}", BAR_WIDTH as usize);
        (self.due, self.width) = (now + BAR_INTERVAL, self.width.max(line.len()));
        note(&format!("{line:0$}\r", self.width));
    }

    /// Leaves the bar's line, so that other text can follow.
    pub fn end_line(&mut self) {
        if std::mem::take(&mut self.width) > 0 {
            note("\n");
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.end_line();
    }
}
