//! Tells a server's `trust` rule from its `peer` rule, where a login cannot: before Postgres 16, and for replication.
//!
//! Only `trust` accepts a login as a role that does not exist. The server logs that login, so its answer is cached.

use std::time::{Duration, Instant};

use hashlink::LruCache;
use parking_lot::Mutex;
use tokio::time::timeout;

use super::connection::Exchange;
use crate::net::{ServerAddress, Socket, Stream};
use crate::postgres::wire::backend::{AUTHENTICATION, ERROR, auth};
use crate::postgres::wire::startup::Startup;
use crate::postgres::wire::{Notice, Reader};

const UNKNOWN_ROLE: &[u8] = b"riprap trust check";
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
const ANSWER_LIFETIME: Duration = Duration::from_secs(60);
const MAX_ANSWERS: usize = 256;

/// The server, the database, and the startup parameter `replication`.
type Question = (ServerAddress, Box<[u8]>, Option<Box<[u8]>>);

pub struct LocalTrust(Mutex<LruCache<Question, (bool, Instant)>>);

impl Default for LocalTrust {
    fn default() -> Self {
        Self(Mutex::new(LruCache::new(MAX_ANSWERS)))
    }
}

impl LocalTrust {
    /// Whether `server` lets every role into `database` unchecked. During an outage its last answer holds.
    pub async fn covers(&self, server: ServerAddress, database: &[u8], replication: Option<&[u8]>) -> bool {
        let question = (server, database.into(), replication.map(Box::from));
        let known = self.0.lock().get(&question).copied();
        if let Some((answer, _)) = known.filter(|(_, at)| at.elapsed() < ANSWER_LIFETIME) {
            return answer;
        }
        let Ok(Some(answer)) = timeout(ANSWER_TIMEOUT, ask(question.clone())).await else {
            return known.is_some_and(|(answer, _)| answer);
        };
        self.0.lock().insert(question, (answer, Instant::now()));
        answer
    }
}

/// `None` if the server did not get as far as its rules.
async fn ask((server, database, replication): Question) -> Option<bool> {
    let mut stream = Stream::Plain(Socket::connect(server).await.ok()?);
    let mut exchange = Exchange::new(&mut stream);
    Startup { user: UNKNOWN_ROLE.into(), database, replication, ..Startup::default() }.write(&mut exchange.out);
    match exchange.next().await.ok()? {
        (AUTHENTICATION, body) => Some(Reader(&body).i32() == Some(auth::OK)),
        (ERROR, body) => Notice::parse(&body).code().is_class(b"28").then_some(false),
        _ => None,
    }
}
