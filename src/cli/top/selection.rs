//! What the keys do: choose a holder, and end it or cancel its statement after a confirmation.

use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use serde_json::Value;

use super::sections::identify;
use crate::health::clients::Act;

const HELP: &str = "q quit   ↑↓ choose a holder   k end it   c cancel its statement";

#[derive(Default)]
pub struct Selection {
    /// An id and not a row, since the rows move. Until the operator chooses, it is the longest holder.
    chosen: Option<u64>,
    footer: Footer,
}

#[derive(Default)]
enum Footer {
    #[default]
    Help,
    Question {
        id: u64,
        act: Act,
        text: String,
    },
    Outcome(String),
}

#[derive(Debug, PartialEq)]
pub enum Command {
    Quit,
    Act(u64, Act),
}

impl Selection {
    pub fn row(&self, holders: &[&Value]) -> usize {
        holders.iter().position(|client| client["id"].as_u64() == self.chosen).unwrap_or_default()
    }

    /// The last line of the screen, and whether it is a question.
    pub fn footer(&self) -> (&str, bool) {
        match &self.footer {
            Footer::Help => (HELP, false),
            Footer::Question { text, .. } => (text, true),
            Footer::Outcome(text) => (text, false),
        }
    }

    pub fn report(&mut self, outcome: String) {
        if !matches!(self.footer, Footer::Question { .. }) {
            self.footer = Footer::Outcome(outcome);
        }
    }

    pub fn press(&mut self, key: KeyEvent, holders: &[&Value]) -> Option<Command> {
        let (footer, row) = (std::mem::take(&mut self.footer), self.row(holders));
        let id = |row: usize| holders.get(row)?["id"].as_u64();
        match (key.code, footer) {
            (KeyCode::Char('c'), _) if key.modifiers.contains(KeyModifiers::CONTROL) => return Some(Command::Quit),
            (KeyCode::Char('q' | 'Q'), _) => return Some(Command::Quit),
            (KeyCode::Char('y' | 'Y'), Footer::Question { id, act, .. }) => return Some(Command::Act(id, act)),
            (_, Footer::Question { .. }) => {}
            (KeyCode::Up, _) => self.chosen = id(row.saturating_sub(1)),
            (KeyCode::Down, _) => self.chosen = id(row + 1).or(id(row)),
            (KeyCode::Char(letter @ ('k' | 'c')), _) => {
                let (act, verb) =
                    if letter == 'k' { (Act::Kill, "End") } else { (Act::Cancel, "Cancel the statement of") };
                let ([number, name, user, address, _], id) = (identify(holders.get(row)?), id(row)?);
                let text = format!("{verb} client {number}? y/n   ({name}, {user} from {address})");
                (self.chosen, self.footer) = (Some(id), Footer::Question { id, act, text });
            }
            _ => {}
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_yes_acts_and_on_the_client_that_was_asked_about_wherever_its_row_has_gone() {
        let (one, two, mut selection) = (json!({ "id": 1 }), json!({ "id": 2 }), Selection::default());
        let mut press = |code: KeyCode, holders: &[&Value]| selection.press(code.into(), holders);
        for code in [KeyCode::Down, KeyCode::Char('k'), KeyCode::Enter, KeyCode::Char('y'), KeyCode::Char('k')] {
            assert_eq!(press(code, &[&one, &two]), None);
        }
        assert_eq!(press(KeyCode::Char('y'), &[&one]), Some(Command::Act(2, Act::Kill)));
    }
}
