//! A client that sends each request both directly and through the pool, and asserts that the replies agree.

use std::collections::BTreeMap;

use super::fixture::setting;
use crate::harness::frontend::{bind, execute, parse, query, statement, sync};
use crate::harness::{Message, Reply, Wire};

pub struct ComparedClient {
    pub direct: Wire,
    pub pooled: Wire,
}

impl ComparedClient {
    /// Sends `parts` in one write, and reads up to the first message with the tag `last`.
    pub async fn exchange(&mut self, parts: &[Vec<u8>], last: char) -> Reply {
        tokio::join!(self.direct.send(parts), self.pooled.send(parts));
        let (direct, mut pooled) = tokio::join!(self.direct.until(last), self.pooled.until(last));
        let sent = parts.concat();
        // A client that waits with more than riprap reads is probed with a ParameterStatus.
        let probes = pooled.0.iter().take_while(|message| message.tag == 'S' && sent.len() > 4 << 20).count();
        pooled.0.drain(..probes);
        assert!(
            comparable(&direct) == comparable(&pooled),
            "  sent: {:.600}\ndirect: {direct:?}\npooled: {pooled:?}",
            sent.escape_ascii().to_string()
        );
        pooled
    }

    pub async fn request(&mut self, parts: &[Vec<u8>]) -> Reply {
        self.exchange(parts, 'Z').await
    }

    /// A simple query, which may fail.
    pub async fn query(&mut self, sql: impl AsRef<[u8]>) -> Reply {
        self.request(&[query(sql)]).await
    }

    /// A simple query that must succeed.
    pub async fn run(&mut self, sql: impl AsRef<[u8]>) -> Reply {
        self.query(sql).await.ok().clone()
    }

    pub async fn extended(&mut self, sql: impl AsRef<[u8]>) -> Reply {
        self.request(&[statement(sql), sync()]).await
    }

    pub async fn value(&mut self, sql: impl AsRef<[u8]>) -> String {
        self.query(sql).await.value()
    }

    pub async fn setting(&mut self, name: &str) -> String {
        self.value(format!("SELECT {}", setting(name))).await
    }

    pub async fn prepare(&mut self, name: &str, sql: impl AsRef<[u8]>) -> Reply {
        self.request(&[parse(name, sql), sync()]).await
    }

    pub async fn execute(&mut self, name: &str, parameters: &[&str]) -> Reply {
        self.request(&[bind("", name, parameters), execute(""), sync()]).await
    }
}

/// A reply without what differs between any two databases, or between two runs.
pub fn comparable(reply: &Reply) -> Vec<Message> {
    let mut messages = Vec::new();
    // The order in which the server reports parameters is an accident of its own bookkeeping.
    let mut parameters = BTreeMap::new();
    for message in &reply.0 {
        let body = match message.tag {
            'S' => {
                parameters.insert(message.strings().swap_remove(0), message.clone());
                continue;
            }
            'Z' => {
                messages.extend(std::mem::take(&mut parameters).into_values());
                message.body.clone()
            }
            'T' => without_table_oids(&message.body),
            'E' | 'N' => without_source_position(&message.body),
            _ => message.body.clone(),
        };
        messages.push(Message { tag: message.tag, body });
    }
    messages.extend(parameters.into_values());
    messages
}

fn without_table_oids(description: &[u8]) -> Vec<u8> {
    let mut description = description.to_vec();
    let mut column = 2;
    while let Some(name) = description[column..].iter().position(|&byte| byte == 0) {
        let oid = column + name + 1;
        description[oid..oid + 4].fill(0);
        column = oid + 18;
    }
    description
}

/// riprap cannot know the file, line and routine of an error that it gives in place of the server.
fn without_source_position(fields: &[u8]) -> Vec<u8> {
    let fields = fields.split_inclusive(|&byte| byte == 0);
    fields.filter(|field| !b"FLR".contains(&field[0])).flatten().copied().collect()
}
