//! `[runtime]`: threads, logs and shutdown.

use super::Timeout;
use super::read::{Section, choice};

#[derive(Clone, Debug)]
pub struct Runtime {
    /// 0 is one per core.
    pub workers: usize,
    pub shutdown_delay: Timeout,
    pub shutdown_timeout: Timeout,
    /// How long a riprap that has been taken over goes on serving its clients.
    pub takeover_grace: Timeout,
    pub log_format: LogFormat,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogFormat {
    Text,
    Json,
}

choice!(LogFormat { Text = "text", Json = "json" });

impl Runtime {
    pub(super) fn read(section: &mut Section) -> Self {
        Self {
            workers: section.within("workers", 0, 0..=1024),
            shutdown_delay: section.or("shutdown_delay", Timeout::OFF),
            shutdown_timeout: section.or("shutdown_timeout", Timeout::from_secs(30)),
            takeover_grace: section.or("takeover_grace", Timeout::from_secs(5)),
            log_format: section.or("log_format", LogFormat::Text),
        }
    }
}
