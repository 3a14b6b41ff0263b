//! Which broker and queue a command works on, and how it reports.

use std::path::PathBuf;
use std::time::Duration;

use crate::amqp::broker::{Connection, Dialler, Login, Options, Url};
use crate::amqp::wire::MAX_NAME;
use crate::cli::failure::Failure;
use crate::cli::terminal::{note, print};
use crate::config::{Retries, ServerTls, TlsMode};

const BLOCKED_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
#[group(id = "broker")]
pub struct Target {
    /// The queue that the messages came from
    #[arg(value_parser = queue_name)]
    queue: String,
    /// The broker, or riprap, as amqp://USER:PASSWORD@HOST:PORT/VHOST or amqps://…
    #[arg(long, env = "RIPRAP_DLQ_URL", hide_env_values = true, required = true)]
    url: Option<String>,
    /// The dead-letter queue, if it is not QUEUE.dlq
    #[arg(long, value_name = "QUEUE", value_parser = queue_name)]
    from: Option<String>,
    /// The certificates to trust for amqps, in place of the system's
    #[arg(long, value_name = "FILE")]
    ca: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

fn queue_name(name: &str) -> Result<String, String> {
    match name.len() {
        1..=MAX_NAME => Ok(name.to_owned()),
        _ => Err(format!("a queue's name has 1 to {MAX_NAME} bytes")),
    }
}

impl Target {
    pub fn queue(&self) -> &str {
        &self.queue
    }

    /// Whether the dead-letter queue was given by name.
    pub fn has_from(&self) -> bool {
        self.from.is_some()
    }

    pub fn wants_json(&self) -> bool {
        self.json
    }

    pub fn dead_letter_queue(&self) -> Result<String, Failure> {
        let usual = || format!("{}{}", self.queue, Retries::default().dead_letter_suffix);
        queue_name(&self.from.clone().unwrap_or_else(usual)).map_err(Failure::settings)
    }

    pub async fn connect(&self) -> Result<(Connection, Login), Failure> {
        // Not parsed by clap, whose errors quote the value.
        let url: Url = self
            .url
            .as_deref()
            .unwrap_or_default()
            .parse()
            .map_err(|why| Failure::settings(format!("the URL is not valid; {why}")))?;
        if self.ca.is_some() && url.tls_mode == TlsMode::Disable {
            return Err(Failure::settings("--ca needs a URL that starts with amqps://"));
        }
        let tls = ServerTls::new(url.tls_mode, self.ca.clone());
        let dialler = Dialler::new(vec![url.address], &tls).map_err(Failure::settings)?;
        let options = Options {
            name: "riprap dlq",
            blocked_timeout: BLOCKED_TIMEOUT,
            on_blocked: Box::new(|why| note(&format!("waiting: {why}\n"))),
        };
        let connection = Connection::open(&dialler, &url.login, options).await;
        Ok((connection.map_err(|error| Failure::runtime("connect", error))?, url.login))
    }

    pub fn report(&self, key: &str, count: u32, sentence: &str) -> Result<(), Failure> {
        print(&if self.json { format!("{{\"{key}\": {count}}}\n") } else { format!("{sentence}\n") })
    }
}
