//! The settings file that the import prints. Text from the set-up appears only inside strings.

use std::fmt::{self, Display};
use std::time::Duration;

const HEADER: &str = "# Imported from PgBouncer. `riprap check --config FILE` shows every setting in force.

# For `riprap status`, `pause` and `reload`, the metrics and the status page, remove the # from these lines.
# [admin]
# listen = \"127.0.0.1:9930\"
";

#[derive(Clone, Default)]
pub(super) struct Document {
    pub postgres: Table,
    pub auth: Table,
    pub tls: Table,
    pub server_tls: Table,
    pub routes: Vec<Table>,
}

#[derive(Clone, Default, PartialEq)]
pub(super) struct Table(Vec<(&'static str, Value)>);

/// As TOML spells it.
#[derive(Clone, PartialEq)]
pub(super) struct Value(String);

impl Document {
    /// A copy whose routes lack `key`.
    pub fn without(&self, key: &str) -> Self {
        let mut copy = self.clone();
        copy.routes.iter_mut().for_each(|route| route.0.retain(|(own, _)| *own != key));
        copy
    }
}

impl Table {
    pub fn set(&mut self, key: &'static str, value: impl Into<Value>) {
        match self.0.iter_mut().find(|(own, _)| *own == key) {
            Some((_, own)) => *own = value.into(),
            None => self.0.push((key, value.into())),
        }
    }

    pub fn set_some(&mut self, key: &'static str, value: Option<impl Into<Value>>) {
        value.into_iter().for_each(|value| self.set(key, value));
    }

    pub fn extend(&mut self, other: Self) {
        other.0.into_iter().for_each(|(key, value)| self.set(key, value));
    }

    /// Leaves out what it would inherit from `base` anyway.
    pub fn beyond(mut self, base: &Self) -> Self {
        self.0.retain(|entry| !base.0.contains(entry));
        self
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl From<&str> for Value {
    /// A JSON string is a TOML string too, but for the controls that JSON lets through.
    fn from(text: &str) -> Self {
        let escape = |c: char| if c.is_control() { format!("\\u{:04x}", u32::from(c)) } else { c.into() };
        Self(serde_json::Value::from(text).to_string().chars().map(escape).collect())
    }
}

impl From<String> for Value {
    fn from(text: String) -> Self {
        text.as_str().into()
    }
}

impl From<bool> for Value {
    fn from(flag: bool) -> Self {
        Self(flag.to_string())
    }
}

impl From<u32> for Value {
    fn from(number: u32) -> Self {
        Self(number.to_string())
    }
}

impl From<Duration> for Value {
    fn from(duration: Duration) -> Self {
        if duration.is_zero() { 0.into() } else { humantime::format_duration(duration).to_string().into() }
    }
}

impl<T: Into<Self>> From<Vec<T>> for Value {
    fn from(items: Vec<T>) -> Self {
        Self(format!("[{}]", items.into_iter().map(|item| item.into().0).collect::<Vec<_>>().join(", ")))
    }
}

impl From<Table> for Value {
    fn from(table: Table) -> Self {
        let entries: Vec<_> = table.0.iter().map(|(key, value)| format!("{key} = {}", value.0)).collect();
        Self(format!("{{ {} }}", entries.join(", ")))
    }
}

impl Display for Document {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sections = [
            ("[postgres]", &self.postgres),
            ("[postgres.auth]", &self.auth),
            ("[postgres.tls]", &self.tls),
            ("[postgres.server_tls]", &self.server_tls),
        ];
        f.write_str(HEADER)?;
        let routes = self.routes.iter().map(|route| ("[[postgres.routes]]", route));
        for (header, table) in sections.into_iter().chain(routes).filter(|(_, table)| !table.is_empty()) {
            writeln!(f, "\n{header}")?;
            table.0.iter().try_for_each(|(key, value)| writeln!(f, "{key} = {}", value.0))?;
        }
        Ok(())
    }
}
