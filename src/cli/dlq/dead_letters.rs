//! A command's connection to one dead-letter queue.

use std::fmt::Display;
use std::time::Duration;

use tokio::time::sleep;

use super::target::Target;
use crate::amqp::broker::{Connection, Error, Login};
use crate::amqp::parking::{Backup, Import, Lock};
use crate::cli::failure::Failure;
use crate::cli::terminal::note;
use crate::config::Retries;

/// The pauses between tries for the lock. Each refusal is a line in the broker's log.
const SHORT_PAUSES: [Duration; 3] =
    [Duration::from_millis(100), Duration::from_millis(400), Duration::from_millis(1500)];
const LONG_PAUSE: Duration = Duration::from_secs(1);
/// How long a count must stand still to show that the last reader's messages are back.
const SETTLING_TIME: Duration = Duration::from_millis(100);
/// More than parking adds in that time.
const SETTLED_GROWTH: u32 = 1000;

pub struct DeadLetters<'a> {
    connection: Connection,
    login: Login,
    name: String,
    exists: bool,
    lock: Option<Lock>,
    target: &'a Target,
}

impl<'a> DeadLetters<'a> {
    /// Fails if the queue is missing, unless QUEUE exists and riprap has yet to park a message from it.
    pub async fn open(target: &'a Target) -> Result<Self, Failure> {
        let name = target.dead_letter_queue()?;
        let (connection, login) = target.connect().await?;
        let mut queue = Self { connection, login, name, exists: true, lock: None, target };
        match queue.find().await {
            Ok(()) => Ok(queue),
            Err(failure) => {
                let _ = queue.close().await;
                Err(failure)
            }
        }
    }

    async fn find(&mut self) -> Result<(), Failure> {
        self.exists = exists(&mut self.connection, &self.name).await.map_err(|error| self.failure(error))?;
        if self.exists {
            return Ok(());
        }
        let (source, suffix) = (self.target.queue(), Retries::default().dead_letter_suffix);
        let missing = format!("that queue does not exist in virtual host {}", self.login.vhost.escape_ascii());
        if self.target.has_from() {
            Err(self.failure(missing))
        } else if let Some(original) = source.strip_suffix(&suffix) {
            Err(self.failure(format!("{missing}; QUEUE is the original queue's name, such as {original}")))
        } else if self.has_source().await? {
            Ok(())
        } else {
            Err(self.failure(format!("{missing}, and nor does {source}")))
        }
    }

    pub async fn has_source(&mut self) -> Result<bool, Failure> {
        let source = self.target.queue();
        exists(&mut self.connection, source).await.map_err(|error| Failure::runtime(format!("find {source}"), error))
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn target(&self) -> &'a Target {
        self.target
    }

    /// The connection, the queue's name and the user.
    pub fn parts(&mut self) -> (&mut Connection, &[u8], &Login) {
        (&mut self.connection, self.name.as_bytes(), &self.login)
    }

    /// Waits only for a reader that is brief, such as riprap when it reads the age.
    pub async fn count_now(&mut self) -> Result<u32, Failure> {
        if !self.wait_briefly().await? {
            note(&format!("something else is reading {}; the messages that it holds are not counted\n", self.name));
        }
        self.count().await
    }

    async fn count(&mut self) -> Result<u32, Failure> {
        if !self.exists {
            let (source, name) = (self.target.queue(), &self.name);
            note(&format!("{source} exists and {name} does not, so nothing is parked there\n"));
            return Ok(0);
        }
        self.connection.count(self.name.as_bytes()).await.map_err(|error| self.failure(error))
    }

    /// Waits until nothing else reads the queue, and keeps other readers out from then on. Returns the count.
    pub async fn lock(&mut self) -> Result<u32, Failure> {
        if !self.wait_briefly().await? {
            note(&format!("waiting: another command, or riprap, is reading {}\n", self.name));
            while !self.try_lock().await? {
                sleep(LONG_PAUSE).await;
            }
        }
        let (mut earlier, mut count) = (None, self.count().await?);
        // A reader that was killed may lose the lock before the queue has its messages back.
        while self.exists && earlier.is_none_or(|earlier| count > SETTLED_GROWTH.saturating_add(earlier)) {
            sleep(SETTLING_TIME).await;
            (earlier, count) = (Some(count), self.count().await?);
        }
        Ok(count)
    }

    /// The caller should have the lock, so that no running command owns them.
    pub fn mention_backups(&self) {
        for backup in Backup::left_for(self.name.as_bytes()) {
            note(&format!(
                "an earlier command left {backup}, with messages that a full queue may have dropped; \
                 park them with `riprap dlq import`, and delete the file\n"
            ));
        }
    }

    /// Says whether it got the lock.
    async fn wait_briefly(&mut self) -> Result<bool, Failure> {
        for pause in SHORT_PAUSES {
            if self.try_lock().await? {
                return Ok(true);
            }
            sleep(pause).await;
        }
        self.try_lock().await
    }

    async fn try_lock(&mut self) -> Result<bool, Failure> {
        if self.exists && self.lock.is_none() {
            let lock = Lock::try_read(&mut self.connection, self.name.as_bytes()).await;
            self.lock = lock.map_err(|error| self.failure(error))?;
        }
        Ok(!self.exists || self.lock.is_some())
    }

    pub async fn unlock(&mut self) -> Result<(), Failure> {
        let Some(lock) = self.lock.take() else { return Ok(()) };
        lock.release(&mut self.connection).await.map_err(|error| self.failure(error))
    }

    pub async fn declare_if_missing(&mut self) -> Result<(), Failure> {
        if !self.exists {
            let declared = Import::declare(&mut self.connection, self.name.as_bytes(), self.target.queue().as_bytes());
            declared.await.map_err(|error| Failure::runtime(format!("declare {}", self.name), error))?;
            self.exists = true;
        }
        Ok(())
    }

    /// `close-ok` shows that the broker has processed every ack.
    pub async fn close(self) -> Result<(), Failure> {
        self.connection.close().await.map_err(|error| Failure::runtime("close the connection", error))
    }

    pub fn failure(&self, cause: impl Display) -> Failure {
        Failure::runtime(format!("read {}", self.name), cause)
    }
}

async fn exists(connection: &mut Connection, queue: &str) -> Result<bool, Error> {
    match connection.depth(queue.as_bytes()).await {
        Err(error) if error.is_no_queue() => Ok(false),
        found => found.map(|_| true),
    }
}
