//! Makes the ParameterStatus messages of Postgres 13 comparable with riprap's.

use std::collections::VecDeque;

use super::{Message, Reply};

/// Postgres 13 reports a parameter whenever it is set. Later versions, and riprap on any version, report only the
/// values that have changed, just before ReadyForQuery.
pub(super) struct DeferredReports {
    reported: Vec<Message>,
    pending: Vec<Message>,
    ready: VecDeque<Message>,
}

impl DeferredReports {
    pub fn after(greeting: &Reply) -> Self {
        Self { reported: greeting.all('S').cloned().collect(), pending: Vec::new(), ready: VecDeque::new() }
    }

    pub fn push(&mut self, message: Message) {
        if message.tag == 'S' {
            return replace(&mut self.pending, message);
        }
        if message.tag == 'Z' {
            for report in self.pending.drain(..) {
                if !self.reported.contains(&report) {
                    replace(&mut self.reported, report.clone());
                    self.ready.push_back(report);
                }
            }
        }
        self.ready.push_back(message);
    }

    /// The next message that a later version would have sent.
    pub fn pop(&mut self) -> Option<Message> {
        self.ready.pop_front()
    }
}

fn replace(reports: &mut Vec<Message>, new: Message) {
    reports.retain(|old| old.strings()[0] != new.strings()[0]);
    reports.push(new);
}
