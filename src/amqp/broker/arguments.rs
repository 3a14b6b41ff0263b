//! Reads a queue's arguments, which AMQP has no method for.
//!
//! A declare is refused with the name and the value of the first argument that differs, so a guess can be corrected
//! until the broker accepts it. Each refusal is a line in the broker's log, and a right guess writes none. A policy
//! never shows.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{Connection, Error};
use crate::amqp::wire::{Malformed, Method, STREAM_OFFSET, TableBuf, Value, code, flag};

/// Only a stream compares this argument, and no queue can be created with it at -1.
const INVALID: &str = "x-stream-max-segment-size-bytes";
const TYPE: &str = "x-queue-type";
/// More than any type of queue has arguments.
const MAX_GUESSES: usize = 32;
/// From RabbitMQ 4 on.
const DEFAULT_DELIVERY_LIMIT: u64 = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QueueType {
    Classic,
    Quorum,
    Stream,
}

#[derive(Clone, Debug, PartialEq)]
enum Argument {
    Text(String),
    Number(i64),
    Flag(bool),
    /// The broker cuts its text at 255 bytes.
    Unreadable,
}

/// How many times a message can be requeued, as far as a queue shows it. Plain data.
#[derive(Clone, Copy)]
pub struct DeliveryLimits {
    /// The queue may count deliveries, and so a policy may give it a limit.
    pub may_apply: bool,
    /// By its argument.
    pub own: Option<u64>,
    /// The broker's, for a queue that has no argument.
    pub default: Option<u64>,
}

/// What could be read about a queue. Unless it [is complete](Self::is_complete), the queue may have more arguments.
#[derive(Clone, Debug, Default)]
pub struct Arguments {
    queue_type: Option<QueueType>,
    values: BTreeMap<String, Argument>,
    /// The declare flags that differ from a durable queue's.
    other_flags: u8,
    is_complete: bool,
    version: u32,
}

impl Arguments {
    pub fn is_complete(&self) -> bool {
        self.is_complete
    }

    pub fn queue_type(&self) -> Option<QueueType> {
        self.queue_type
    }

    /// Whether a requeue may bring a message nearer to a delivery limit, which a policy can give any quorum queue.
    pub fn may_count_deliveries(&self) -> bool {
        matches!(self.queue_type, None | Some(QueueType::Quorum))
    }

    /// How many times a message can be requeued, by the argument or by the broker's default.
    pub fn delivery_limit(&self) -> Option<u64> {
        let limits = self.delivery_limits();
        limits.own.or(limits.default)
    }

    pub fn delivery_limits(&self) -> DeliveryLimits {
        let argument = self.number("x-delivery-limit");
        let has_default = argument.is_none() && self.queue_type == Some(QueueType::Quorum) && self.version >= 4;
        DeliveryLimits {
            may_apply: self.may_count_deliveries(),
            // RabbitMQ 4 takes a negative limit for none. RabbitMQ 3 finds every count over it.
            own: argument.and_then(|limit| limit.try_into().ok().or((self.version < 4).then_some(0))),
            default: has_default.then_some(DEFAULT_DELIVERY_LIMIT),
        }
    }

    pub fn has_dead_letter_exchange(&self) -> bool {
        self.has("x-dead-letter-exchange")
    }

    /// Whether a dead letter's own routing key decides where it goes.
    pub fn dead_letters_by_key(&self) -> bool {
        self.has_dead_letter_exchange() && !self.has("x-dead-letter-routing-key")
    }

    pub fn message_ttl(&self) -> Option<Duration> {
        self.number("x-message-ttl")?.try_into().ok().map(Duration::from_millis)
    }

    pub fn has(&self, name: &str) -> bool {
        self.values.contains_key(name)
    }

    pub fn number(&self, name: &str) -> Option<i64> {
        match self.values.get(name)? {
            &Argument::Number(number) => Some(number),
            _ => None,
        }
    }

    /// Whether a message's priority may decide its place in the queue.
    pub fn may_have_priorities(&self) -> bool {
        match self.queue_type {
            Some(QueueType::Quorum) => self.version >= 4,
            _ => !self.is_complete || self.has("x-max-priority"),
        }
    }

    pub fn is_single_active(&self) -> bool {
        self.values.get("x-single-active-consumer") == Some(&Argument::Flag(true))
    }

    /// Whether a consumer is sure to get messages, and its cancel not to delete the queue.
    pub fn allows_brief_consumer(&self) -> bool {
        let is_lasting_classic = self.queue_type == Some(QueueType::Classic)
            && self.is_complete
            && self.other_flags & flag::declare::AUTO_DELETE == 0;
        !self.is_single_active() && (is_lasting_classic || self.queue_type == Some(QueueType::Quorum))
    }

    /// Whether the queue refuses a publish when it is full, whatever its policy. On a quorum queue, a policy's
    /// `overflow` overrides the argument.
    pub fn never_drops_head(&self) -> bool {
        let rejects = matches!(self.values.get("x-overflow"), Some(Argument::Text(mode)) if mode != "drop-head");
        rejects && self.queue_type == Some(QueueType::Classic)
    }

    fn guess(&self) -> TableBuf {
        let mut table = invalid_queue_arguments();
        // A wrong guess of `classic` would pass under `quorum_queue.property_equivalence.relaxed_checks_on_redeclaration`.
        let is_classic = self.queue_type == Some(QueueType::Classic);
        table.push(TYPE, Value::string(if is_classic { b"classic" } else { b"quorum" }));

        for (name, value) in &self.values {
            match value {
                Argument::Text(text) => table.push(name, Value::string(text.as_bytes())),
                Argument::Number(number) => table.push(name, Value { kind: b'l', bytes: &number.to_be_bytes() }),
                &Argument::Flag(flag) => table.push(name, Value { kind: b't', bytes: &[flag.into()] }),
                Argument::Unreadable => {}
            }
        }
        table
    }

    /// Learns from the text of a refusal. Returns whether another guess is worth making.
    fn correct(&mut self, refusal: &str) -> bool {
        let Some((name, rest)) = refusal.split_once("inequivalent arg '").and_then(|(_, it)| it.split_once('\''))
        else {
            return false;
        };
        let current = rest.rsplit_once(" but current is ").map_or("", |(_, current)| current);
        match name {
            "durable" => self.other_flags ^= flag::declare::DURABLE,
            "auto_delete" => self.other_flags ^= flag::declare::AUTO_DELETE,
            TYPE => {
                let before = self.queue_type;
                self.queue_type = if current == "none" { Some(QueueType::Classic) } else { type_named(current) };
                return self.queue_type != before
                    && matches!(self.queue_type, Some(QueueType::Classic | QueueType::Quorum));
            }
            _ if current == "none" => return self.values.remove(name).is_some(),
            _ => {
                let value = parse(current, self.values.get(name));
                let was_guessed = self.values.get(name).is_some_and(|guess| *guess != Argument::Unreadable);
                if value.is_none() && was_guessed {
                    // The queue may or may not have it. A guess without it gets a shorter text.
                    self.values.remove(name);
                    return true;
                }
                let value = value.unwrap_or(Argument::Unreadable);
                let before = self.values.insert(name.into(), value.clone());
                return value != Argument::Unreadable && before != Some(value);
            }
        }
        true
    }
}

/// A declare with these cannot create its queue.
pub fn invalid_queue_arguments() -> TableBuf {
    TableBuf::from_iter([(INVALID, Value { kind: b'l', bytes: &(-1_i64).to_be_bytes() })])
}

/// Reads `the value '5' of type 'long'`, or just `'5'` when the `guess` had a value too.
fn parse(current: &str, guess: Option<&Argument>) -> Option<Argument> {
    let quoted = current.strip_suffix('\'').filter(|it| !it.contains("..."))?;
    let (text, kind) = match (quoted.strip_prefix("the value '"), guess) {
        (Some(typed), _) => typed.rsplit_once("' of type '")?,
        (None, Some(Argument::Text(_))) => (quoted.strip_prefix('\'')?, "longstr"),
        (None, Some(Argument::Flag(_))) => (quoted.strip_prefix('\'')?, "bool"),
        (None, _) => (quoted.strip_prefix('\'')?, "long"),
    };
    match kind {
        "longstr" => Some(Argument::Text(text.into())),
        "bool" => text.parse().ok().map(Argument::Flag),
        _ => text.parse().ok().map(Argument::Number),
    }
}

fn type_named(text: &str) -> Option<QueueType> {
    let types = [("classic", QueueType::Classic), ("quorum", QueueType::Quorum), ("stream", QueueType::Stream)];
    types.into_iter().find_map(|(name, queue_type)| text.contains(name).then_some(queue_type))
}

impl Connection {
    /// Reads a queue's arguments, with an `earlier` reading for the first guess. It never creates the queue, and
    /// nothing is known of one that does not exist. Without configure permission, only the type can be read.
    pub async fn arguments(&mut self, queue: &[u8], earlier: Option<&Arguments>) -> Result<Arguments, Error> {
        let mut found = earlier.filter(|it| it.is_complete).cloned().unwrap_or_default();
        (found.is_complete, found.version) = (false, self.version());
        let guessed = found.values.clone();
        for _ in 0..MAX_GUESSES {
            let flags = flag::declare::DURABLE ^ found.other_flags;
            match self.declare_as(queue, flags, found.guess().as_table()).await {
                Ok(_) => {
                    found.queue_type.get_or_insert(QueueType::Quorum);
                    found.is_complete = true;
                    return Ok(found);
                }
                Err(Error::Refused { code: code::PRECONDITION_FAILED, text }) if found.correct(&text) => {}
                Err(error) if error.is_channel_error() => break,
                Err(error) => return Err(error),
            }
        }
        // The broker has not confirmed what is left of the first guess.
        found.values.retain(|name, value| guessed.get(name) != Some(value));
        found.queue_type = self.queue_type(queue).await?;
        Ok(found)
    }

    /// Needs only read permission. A consume with a wrong stream offset is refused with the queue's type.
    pub async fn queue_type(&mut self, queue: &[u8]) -> Result<Option<QueueType>, Error> {
        let offset = TableBuf::from_iter([(STREAM_OFFSET, Value::TRUE)]);
        let consume = Method::Consume { ticket: 0, queue, consumer: b"", flags: 0, arguments: offset.as_table() };
        match self.request(consume).await {
            Ok(_) => Err(Malformed::Expected("a wrong stream offset to be refused").into()),
            Err(Error::Refused { code: code::PRECONDITION_FAILED, text }) => {
                Ok(match text.rsplit_once(" of queue type ") {
                    Some((_, name)) => type_named(name),
                    None => text.contains("invalid_stream_offset").then_some(QueueType::Stream),
                })
            }
            Err(error) if error.is_channel_error() => Ok(None),
            Err(error) => Err(error),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(name: &str, difference: &str) -> String {
        format!("PRECONDITION_FAILED - inequivalent arg '{name}' for queue 'q' in vhost '/': received {difference}")
    }

    #[test]
    fn a_guess_is_corrected_by_each_form_of_refusal() {
        let mut found = Arguments::default();
        let mut correct = |difference| {
            assert!(found.correct(&refusal("x-max-length", difference)));
            found.number("x-max-length")
        };
        assert_eq!(correct("none but current is the value '5' of type 'byte'"), Some(5));
        assert_eq!(correct("'5' but current is '700'"), Some(700));
        assert_eq!(correct("the value '700' of type 'long' but current is none"), None);
    }

    #[test]
    fn a_text_that_is_cut_short_shows_an_argument_only_if_the_guess_lacked_it() {
        let (mut found, name) = (Arguments::default(), "x-dead-letter-exchange");
        assert!(found.correct(&refusal(name, "none but current is the value '' of type 'longstr'")));
        assert!(found.correct(&refusal(name, "the value '' of type 'longstr' but cur...")));
        assert!(!found.has_dead_letter_exchange());
        assert!(!found.correct(&refusal(name, "none but current is the val...")));
        assert!(found.has_dead_letter_exchange());
    }

    #[test]
    fn the_delivery_limit_depends_on_the_version() {
        let limit = |version, argument: Option<i64>| {
            let values =
                argument.map(|limit| ("x-delivery-limit".into(), Argument::Number(limit))).into_iter().collect();
            Arguments { queue_type: Some(QueueType::Quorum), values, version, ..Arguments::default() }.delivery_limit()
        };
        assert_eq!([None, Some(-1), Some(3)].map(|it| limit(3, it)), [None, Some(0), Some(3)]);
        assert_eq!([None, Some(-1), Some(3)].map(|it| limit(4, it)), [Some(20), None, Some(3)]);
    }
}
