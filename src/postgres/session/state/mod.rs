//! What follows a client from one server connection to the next.

pub mod application_name;
mod literal;
mod parse_context;
mod reported;
mod settings;
mod size;
mod statement;
mod statements;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

pub use literal::{identifier, literal};
pub use parse_context::ParseContext;
pub use reported::Reported;
pub use settings::{NO_ROLE, ROLE, SESSION_AUTHORIZATION, Settings, timeout};
pub use size::{NAME, facts_size};
pub use statement::{Statement, unreadable, user_types};
pub use statements::Statements;

use super::config::SessionConfig;
use super::sequences::SequenceHabit;
use crate::config::Mode;
use crate::postgres::defaults::Defaults;
use crate::postgres::memory::Account;
use crate::postgres::sql::{Facts, Scanner};

/// A setting, and its value if it has one.
pub type SettingValue = (Box<[u8]>, Option<Box<[u8]>>);

/// Who a client is, and what it was told at login.
pub struct LoginInfo {
    /// Never used again for another client.
    pub id: u64,
    pub pid: i32,
    /// Its `application_name` ends with its address.
    pub names_host: bool,
    /// What `RESET` goes back to: the startup parameters, and any of the client's defaults that have since changed.
    pub settings: Settings,
    pub reported: Reported,
    /// The defaults that lie beneath those.
    pub defaults: Arc<Defaults>,
    /// Wakes the client's task when something that its session waits for has happened.
    pub waker: Waker,
    pub memory: Account,
}

/// Plain data, which the other parts of a session read and update.
pub struct SessionState {
    pub config: Arc<SessionConfig>,
    pub mode: Mode,
    pub login: LoginInfo,
    pub settings: Settings,
    /// The parameter values that the client has been sent.
    pub reported: Reported,
    pub statements: Statements,
    pub sequences: SequenceHabit,
    /// How many times the client has been given a server connection.
    pub checkouts: u64,
    /// The version of the catalog with which the statements were scanned, or an earlier one.
    catalog_version: u64,
}

impl SessionState {
    pub fn new(config: Arc<SessionConfig>, login: LoginInfo) -> Self {
        let (settings, reported) = (login.settings.clone(), login.reported.clone());
        let (mode, statements, catalog_version) = (config.mode, Statements::default(), config.surveyor.version());
        Self {
            mode,
            config,
            login,
            settings,
            reported,
            statements,
            sequences: SequenceHabit::default(),
            checkouts: 0,
            catalog_version,
        }
    }

    /// The memory that it holds.
    #[inline]
    pub fn size(&self) -> usize {
        let LoginInfo { settings, reported, .. } = &self.login;
        let changed_settings = if self.settings.is_shared_with(settings) { 0 } else { self.settings.size() };
        let changed_reports = if self.reported.is_same(reported) { 0 } else { self.reported.frames().len() };
        settings.size() + changed_settings + reported.frames().len() + changed_reports + self.statements.size()
    }

    /// Drops the state of a session that will run no more statements.
    pub fn free(&mut self) {
        (self.settings, self.reported, self.statements) = Default::default();
        (self.login.settings, self.login.reported) = Default::default();
        self.login.memory.clear();
    }

    /// The value that the client or an administrator has given a setting.
    pub fn setting(&self, name: &[u8]) -> Option<&[u8]> {
        self.settings.get(name).or_else(|| self.login.defaults.get(name))
    }

    /// How a setting that pg_settings does not list reads on a server connection after a reset.
    pub fn unset_value(&self, name: &[u8]) -> &[u8] {
        self.login.defaults.get(name).unwrap_or(match name {
            ROLE => NO_ROLE,
            SESSION_AUTHORIZATION => &self.config.user,
            _ => b"",
        })
    }

    /// Takes these `values`, which a server has shown for settings that may have changed.
    pub fn adopt(&mut self, values: Vec<SettingValue>) {
        let mut settings: BTreeMap<_, _> = self.settings.iter().cloned().collect();
        for (name, value) in values {
            let is_default =
                |value: &[u8]| value == self.unset_value(&name) && self.login.settings.get(&name).is_none();
            match value.filter(|value| name.contains(&b'.') || value.is_empty() || !is_default(value)) {
                Some(value) => settings.insert(name, value),
                None => settings.remove(&name),
            };
        }
        self.replace_settings(Settings::new(settings));
    }

    /// Takes the settings that the client's SQL has left.
    pub fn replace_settings(&mut self, settings: Settings) {
        let LoginInfo { names_host, settings: startup, .. } = &self.login;
        self.settings = if *names_host { application_name::keep_host(settings, startup) } else { settings };
    }

    /// Its `application_name`, without an address that riprap has added.
    pub fn own_application_name(&self) -> &[u8] {
        let name = self.reported.get(application_name::NAME).unwrap_or_default();
        if self.login.names_host { application_name::without_host(name, &self.login.settings) } else { name }
    }

    /// Keeps the defaults that the client logged in with, on a connection that has these `defaults`.
    pub fn rebase(&mut self, defaults: &Arc<Defaults>) {
        let kept = self.login.defaults.kept_on(defaults);
        (self.login.settings, self.settings) = (self.login.settings.or(&kept), self.settings.or(&kept));
        self.login.defaults = defaults.clone();
    }

    #[inline]
    pub fn query_timeout(&self) -> Option<Duration> {
        self.query_timeout_under(&self.settings)
    }

    /// The one that a `RESET` brings back.
    pub fn startup_query_timeout(&self) -> Option<Duration> {
        self.query_timeout_under(&self.login.settings)
    }

    #[inline]
    fn query_timeout_under(&self, settings: &Settings) -> Option<Duration> {
        let default = || self.login.defaults.get(b"statement_timeout").map(settings::timeout);
        settings.query_timeout().or_else(default).unwrap_or(self.config.query_timeout)
    }

    pub fn idle_timeout(&self) -> Option<Duration> {
        let default = || self.login.defaults.get(b"idle_in_transaction_session_timeout").map(settings::timeout);
        self.settings.idle_timeout().or_else(default).unwrap_or(self.config.idle_timeout)
    }

    pub fn gets_warnings(&self) -> bool {
        !self.setting(b"client_min_messages").is_some_and(|level| level.eq_ignore_ascii_case(b"error"))
    }

    pub fn searches_temporary_schema(&self) -> bool {
        self.setting(b"search_path").is_some_and(|path| memchr::memmem::find(path, b"pg_temp").is_some())
    }

    /// Whether the client can listen to `channel` through the pool's shared connection.
    pub fn can_share(&self, channel: &[u8]) -> bool {
        let is_utf8 = self.reported.get(b"server_encoding") == Some(b"UTF8") && str::from_utf8(channel).is_ok();
        self.mode == Mode::Auto
            && self.config.pins.pool_size() > 1
            && self.reported.is_unconverted()
            && (channel.is_ascii() || is_utf8)
    }

    /// Reads `sql` as a server would under the client's settings.
    #[inline]
    pub fn scan(&self, sql: &[u8]) -> Facts {
        self.config.surveyor.with_catalog(|catalog| catalog.scan(sql, self.reported.dialect(), &self.config.pin_on))
    }

    pub fn scanner(&self) -> Scanner {
        self.config.surveyor.with_catalog(|catalog| catalog.scanner(self.reported.dialect(), &self.config.pin_on))
    }

    /// Takes a reloaded config, and says whether SQL must be scanned again.
    pub fn set_config(&mut self, config: Arc<SessionConfig>) -> bool {
        let before = std::mem::replace(&mut self.config, config);
        let differs = before.pin_on != self.config.pin_on || !Arc::ptr_eq(&before.surveyor, &self.config.surveyor);
        if differs {
            self.rescan();
        }
        differs
    }

    /// Scans the statements again if the catalog has changed, and says whether it has.
    #[inline]
    pub fn follow_catalog(&mut self) -> bool {
        let has_changed = self.catalog_version != self.config.surveyor.version();
        if has_changed {
            self.rescan();
        }
        has_changed
    }

    pub fn rescan(&mut self) {
        let SessionConfig { surveyor, pin_on, .. } = &*self.config;
        self.catalog_version = surveyor.version();
        self.statements.rescan(|sql, dialect| surveyor.with_catalog(|catalog| catalog.scan(sql, dialect, pin_on)));
    }
}
