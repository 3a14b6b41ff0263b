//! Reads another replica's server-sent events.

use std::time::Duration;

use bytes::BytesMut;
use reqwest::Response;
use tokio::time::timeout;

use super::{NoAnswer, Report};

/// How often a quiet stream says that it is alive. Writing is also how a subscriber is found to have left.
pub const KEEP_ALIVE: Duration = Duration::from_secs(2);
const MISSED_KEEP_ALIVES: u32 = 4;
const MAX_LINE_BYTES: usize = 1 << 20;

pub struct EventStream {
    response: Response,
    unread: BytesMut,
}

impl EventStream {
    pub(super) fn new(response: Response) -> Self {
        Self { response, unread: BytesMut::new() }
    }

    /// The next event's data, which riprap writes as one line of JSON.
    pub async fn next(&mut self) -> Result<Report, NoAnswer> {
        loop {
            while let Some(end) = memchr::memchr(b'\n', &self.unread) {
                let line = self.unread.split_to(end + 1);
                if let Some(data) = line.strip_prefix(b"data:") {
                    return serde_json::from_slice(data).map_err(|_| NoAnswer::Stranger(self.response.status()));
                }
            }
            if self.unread.len() > MAX_LINE_BYTES {
                return Err(NoAnswer::Stranger(self.response.status()));
            }
            match timeout(KEEP_ALIVE * MISSED_KEEP_ALIVES, self.response.chunk()).await {
                Ok(Ok(Some(chunk))) => self.unread.extend(chunk),
                Ok(_) => return Err(NoAnswer::Unreachable("its stream of events ended".into())),
                Err(_) => return Err(NoAnswer::Silent),
            }
        }
    }
}
