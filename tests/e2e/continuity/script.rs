//! A client's side of a conversation, which can be played directly and through riprap.

use crate::harness::frontend::{query, statement, sync};
use crate::harness::{Message, Wire};
use crate::sharing::compare::comparable;

/// What a script can leave behind, in the database and in its session.
const STATE: &str = "SELECT (SELECT array_agg((n, md5(note)) ORDER BY n, note) FROM t),
    (SELECT array_agg(n ORDER BY n) FROM keyed), (SELECT array_agg(n ORDER BY n) FROM once),
    coalesce(current_setting('app.tenant', true), ''), current_setting('work_mem')";

#[derive(Default)]
pub struct Script(Vec<Step>);

/// One write, and the tags of the replies that the client then waits for.
pub struct Step {
    bytes: Vec<u8>,
    awaited: &'static str,
}

impl Script {
    /// Each statement in a Query of its own.
    pub fn simple(statements: &[&str]) -> Self {
        Self::default().queries(statements)
    }

    /// Each statement with a Parse, Bind, Execute and Sync of its own.
    pub fn extended(statements: &[&str]) -> Self {
        statements.iter().fold(Self::default(), |script, sql| script.request(&[statement(sql), sync()]))
    }

    pub fn queries(self, statements: &[&str]) -> Self {
        statements.iter().fold(self, |script, sql| script.request(&[query(sql)]))
    }

    pub fn request(self, parts: &[Vec<u8>]) -> Self {
        self.exchange(parts, "Z")
    }

    pub fn exchange(mut self, parts: &[Vec<u8>], awaited: &'static str) -> Self {
        self.0.push(Step { bytes: parts.concat(), awaited });
        self
    }

    pub fn steps(&self) -> &[Step] {
        &self.0
    }
}

pub fn in_both_protocols(statements: &[&str]) -> [Script; 2] {
    [Script::simple(statements), Script::extended(statements)]
}

/// Plays `steps`, and gives their replies.
pub async fn play(steps: &[Step], client: &mut Wire) -> Vec<Message> {
    let mut replies = Vec::new();
    for step in steps {
        client.send([&step.bytes]).await;
        for tag in step.awaited.chars() {
            replies.extend(comparable(&client.until(tag).await));
        }
    }
    replies
}

/// Plays the last `steps` of a script. Gives their replies and the state that is left, which it then clears.
pub async fn finish(steps: &[Step], client: &mut Wire) -> Vec<Message> {
    let mut replies = play(steps, client).await;
    replies.extend(comparable(&client.query(STATE).await));
    client.run("DISCARD ALL").await;
    client.run("DELETE FROM t; DELETE FROM keyed; DELETE FROM once").await;
    replies
}
