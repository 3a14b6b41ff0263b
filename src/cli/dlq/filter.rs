//! Which parked messages a command applies to.

use std::time::{Duration, SystemTime};

use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

use crate::amqp::Message;
use crate::amqp::parking::Record;
use crate::amqp::wire::Value;

/// A message must match every flag. A flag that is repeated matches any of its values, except `--header`.
#[derive(clap::Args, Default, PartialEq)]
#[command(next_help_heading = "Filters, all of which a message must match")]
pub struct Filter {
    /// Its reason, such as patient, quick, rejected or crashed. Repeat it to allow several
    #[arg(long)]
    reason: Vec<String>,
    /// A part of its cause, such as "SQLSTATE 23505". Repeat it to allow several
    #[arg(long, value_name = "TEXT", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    cause: Vec<String>,
    /// The routing key that it was published with. Repeat it to allow several
    #[arg(long, value_name = "KEY")]
    routing_key: Vec<String>,
    /// A header, with its value as peek shows it. Repeat it to require several
    #[arg(long, value_name = "K=V", value_parser = header)]
    header: Vec<(String, String)>,
    /// Its message_id, or the id that peek shows if it has none. Repeat it to allow several
    #[arg(long)]
    id: Vec<String>,
    /// It was parked at this time or later: 2026-03-01T09:30:00Z, or 2h for two hours ago
    #[arg(long, value_name = "TIME", value_parser = time)]
    since: Option<SystemTime>,
    /// It was parked at this time or earlier
    #[arg(long, value_name = "TIME", value_parser = time)]
    until: Option<SystemTime>,
}

impl Filter {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn matches(&self, message: &Message) -> bool {
        let record = Record::of(message);
        let is_any_of = |wanted: &[String], found: Option<&[u8]>| {
            wanted.is_empty() || wanted.iter().any(|wanted| Some(wanted.as_bytes()) == found)
        };
        let has_cause = |part: &String| memchr::memmem::find(record.cause().unwrap_or_default(), part.as_bytes());
        // A message's time has whole seconds, so it may have been parked up to a second later.
        let is_since = |since| record.failed_at().is_some_and(|at| at + Duration::from_secs(1) > since);
        is_any_of(&self.reason, record.reason())
            && is_any_of(&self.routing_key, record.routing_key())
            && (self.cause.is_empty() || self.cause.iter().any(|part| has_cause(part).is_some()))
            && self.header.iter().all(|(name, wanted)| record.headers().get(name).is_some_and(|it| is(it, wanted)))
            && self.since.is_none_or(is_since)
            && self.until.is_none_or(|until| record.failed_at().is_some_and(|at| at <= until))
            && (self.id.is_empty() || is_any_of(&self.id, Some(&record.id())))
    }
}

fn is(value: Value<'_>, wanted: &str) -> bool {
    match (value.as_string(), value.to_json()) {
        (Some(bytes), _) => bytes == wanted.as_bytes(),
        (None, serde_json::Value::String(shown)) => shown == wanted,
        (None, other) => wanted.parse::<serde_json::Value>().is_ok_and(|wanted| wanted == other),
    }
}

fn header(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("write the header's name and value, as in tenant=acme")?;
    Ok((name.into(), value.into()))
}

/// A time without an offset is refused, since a wrong guess could purge the wrong hours.
fn time(text: &str) -> Result<SystemTime, &'static str> {
    let ago = || SystemTime::now().checked_sub(humantime::parse_duration(text).ok()?);
    let time = OffsetDateTime::parse(text, &Rfc3339).ok().map(SystemTime::from).or_else(ago);
    time.ok_or("write a time with its offset, as in 2026-03-01T09:30:00Z or …+01:00, or an age such as 90m or 2d")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_needs_its_offset_or_is_an_age() {
        assert_eq!(time("2026-03-01T10:30:00+01:00"), Ok(humantime::parse_rfc3339("2026-03-01T09:30:00Z").unwrap()));
        assert_eq!(time("2h").unwrap().elapsed().unwrap().as_secs() / 3600, 2);
        for ambiguous in ["2026-03-01", "2026-03-01T09:30:00", "09:30", "90", ""] {
            assert!(time(ambiguous).is_err(), "{ambiguous}");
        }
    }
}
