//! Format 1: the headers of each kind of copy that riprap publishes.

use std::time::{Duration, SystemTime};

use super::{ParkReason, Record, Symptom};
use crate::amqp::message::{Message, Origin};
use crate::amqp::repeats::CrashCount;
use crate::amqp::retry::ATTEMPT_HEADER;
use crate::amqp::wire::{Header, MAX_NAME, Malformed, Property, Table, TableBuf, Value};

const FORMAT: &str = "x-riprap-format";
pub const QUEUE: &str = "x-riprap-queue";
pub const EXCHANGE: &str = "x-riprap-exchange";
pub const ROUTING_KEY: &str = "x-riprap-routing-key";
pub const ATTEMPTS: &str = "x-riprap-attempts";
pub const REASON: &str = "x-riprap-reason";
pub const FAILED_AT: &str = "x-riprap-failed-at";
pub const FIRST_FAILED_AT: &str = "x-riprap-first-failed-at";
pub const CAUSE: &str = "x-riprap-cause";
pub const CONSUMER: &str = "x-riprap-consumer";
pub const SQLSTATE: &str = "x-riprap-sqlstate";
/// A forward's last response.
pub const HTTP_STATUS: &str = "x-riprap-http-status";
pub const HTTP_BODY: &str = "x-riprap-http-body";
/// How many times `replay_when_healthy` has sent it back. Parking keeps it.
pub const REPLAYS: &str = "x-riprap-replays";
/// On a replayed message: when it was parked.
pub const PARKED_AT: &str = "x-riprap-parked-at";
/// On a copy that takes the place of a message that a consumer has had.
const REDELIVERED: &str = "x-riprap-redelivered";
/// On a copy of a message that consumers have died holding.
const CRASHES: &str = "x-riprap-crashes";
const EXPIRATION: &str = "x-riprap-expiration";
const USER_ID: &str = "x-riprap-user-id";
const CC: &str = "x-riprap-cc";

/// A quorum queue adds these to a delivery. A copy starts with no deliveries.
pub const DELIVERY_COUNTS: [&str; 2] = ["x-delivery-count", "x-acquired-count"];

/// A larger header frame is given no details, which could push it over the broker's `frame_max`.
const MAX_HEADER: usize = 120 << 10;

const VERSION: u32 = 1;
pub const PERSISTENT: &[u8] = &[2];

/// The header frame for the parked copy of a message from `queue`.
pub fn parked(message: &Message, queue: &[u8], reason: &ParkReason, at: SystemTime) -> Result<Vec<u8>, Malformed> {
    let origin = first_origin(message.origin(), message.header());
    let (header, mut headers) = copy(Header::parse(message.header())?, queue, Some(origin))?;
    headers.push_count(ATTEMPTS, reason.deliveries);
    headers.push(REASON, Value::string(reason.cause.name().as_bytes()));
    push_time(&mut headers, FAILED_AT, at);
    match &reason.symptom {
        Some(Symptom::SqlState(code)) => headers.push(SQLSTATE, Value::string(code)),
        Some(Symptom::Response(response)) => headers.push_count(HTTP_STATUS, response.status.as_u16().into()),
        Some(Symptom::NoResponse(_)) | None => {}
    }
    if message.header().len() <= MAX_HEADER {
        headers.push(CAUSE, Value::string(reason.to_string().as_bytes()));
        headers.push(CONSUMER, Value::string(reason.consumer.as_bytes()));
        push_time(&mut headers, FIRST_FAILED_AT, at.checked_sub(reason.failing_for).unwrap_or(at));
        if let Some(Symptom::Response(response)) = &reason.symptom
            && !response.body.is_empty()
        {
            headers.push(HTTP_BODY, Value::string(response.body.as_bytes()));
        }
    }
    Ok(header.encode_with(headers.as_table()))
}

fn push_time(headers: &mut TableBuf, name: &str, time: SystemTime) {
    let seconds = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs();
    headers.push(name, Value { kind: b'T', bytes: &seconds.to_be_bytes() });
}

/// The header frame for parking a message that a replay pushed out of `queue`.
pub fn displaced(message: &Message, queue: &[u8]) -> Result<Vec<u8>, Malformed> {
    let origin = first_origin(message.origin(), message.header());
    let (header, headers) = copy(Header::parse(message.header())?, queue, Some(origin))?;
    Ok(header.encode_with(headers.as_table()))
}

/// The header frame for replaying a parked message to `queue`.
pub fn replayed(message: &Message, queue: &[u8]) -> Result<Vec<u8>, Malformed> {
    let header = Header::parse(message.header())?;
    let origin = recorded_origin(header.headers()).or_else(|| {
        let death = death_in(header.headers(), queue)?;
        let routing_key = death.get("routing-keys")?.elements().next()?;
        origin(death.get("exchange")?, routing_key)
    });
    let parked_at = header.headers().get(FAILED_AT);
    let (header, headers) = copy(header, queue, origin)?;
    let mut headers = headers.as_table().without(&DELIVERY_COUNTS)?;
    parked_at.into_iter().for_each(|time| headers.push(PARKED_AT, time));
    Ok(header.encode_with(headers.as_table()))
}

/// The same, with one more automatic replay counted.
pub fn replayed_automatically(message: &Message, queue: &[u8]) -> Result<Vec<u8>, Malformed> {
    let replayed = replayed(message, queue)?;
    let header = Header::parse(&replayed)?;
    let mut headers = header.headers().without(&[REPLAYS])?;
    headers.push_count(REPLAYS, Record::of(message).replays().saturating_add(1));
    Ok(header.encode_with(headers.as_table()))
}

/// The header frame for a copy that `user` publishes to the tail of `queue`, where the message came from. The copy
/// expires when the message would have: riprap has `held` it for a while, and the queue may have a `ttl`.
pub fn returned(
    message: &Message,
    queue: &[u8],
    user: Option<&[u8]>,
    held: Duration,
    ttl: Option<Duration>,
) -> Result<Vec<u8>, Malformed> {
    let (mut header, headers) = unchanged(message, user)?;
    let lifetime = header.expiration().into_iter().chain(ttl).min();
    let left = lifetime.map(|lifetime| lifetime.saturating_sub(held).as_millis().to_string());
    if let Some(left) = &left {
        header.replace(Property::Expiration, Some(left.as_bytes()));
    }
    let mut headers = headers.as_table().without(&[FORMAT, QUEUE, EXCHANGE, ROUTING_KEY])?;
    record_origin(&mut headers, queue, Some(first_origin(message.origin(), message.header())));
    Ok(header.encode_with(headers.as_table()))
}

/// The header frame for a copy that `user` publishes to the tail of the dead-letter queue that it came from.
pub fn rotated(message: &Message, user: Option<&[u8]>) -> Result<Vec<u8>, Malformed> {
    let (header, headers) = unchanged(message, user)?;
    Ok(encode_exactly(header, headers.as_table()))
}

/// A message that has no table is given none, and loses one that a quorum queue made for its count.
fn encode_exactly<'a>(mut header: Header<'a>, Table(table): Table<'a>) -> Vec<u8> {
    let has_table = !table.is_empty() || header.get(Property::Headers) == Some(&[]);
    header.replace(Property::Headers, has_table.then_some(table));
    header.encode()
}

/// The header frame for an imported message, whose `expiration` is moved as parking would move it.
pub fn imported(message: &Message, user: Option<&[u8]>) -> Result<Vec<u8>, Malformed> {
    let (mut header, mut headers) = unchanged(message, user)?;
    if let Some(expiration) = header.replace(Property::Expiration, None) {
        headers = headers.as_table().without(&[EXPIRATION])?;
        headers.push(EXPIRATION, Value::string(expiration));
    }
    Ok(encode_exactly(header, headers.as_table()))
}

/// The header frame of a message that a consumer has had, for a copy that the broker will take to be new.
pub fn redelivered(message: &Message) -> Result<Vec<u8>, Malformed> {
    let header = Header::parse(message.header())?;
    let mut headers = header.headers().without(&[REDELIVERED])?;
    headers.push(REDELIVERED, Value::TRUE);
    Ok(header.encode_with(headers.as_table()))
}

/// The header frame of a message, with this crash count in place of any earlier one.
pub fn with_crash_count(message: &Message, crash_count: CrashCount) -> Result<Vec<u8>, Malformed> {
    let header = Header::parse(message.header())?;
    let mut headers = header.headers().without(&[CRASHES])?;
    if message.header().len() <= MAX_HEADER {
        headers.push(CRASHES, crash_count.to_table().as_table().into());
    }
    Ok(header.encode_with(headers.as_table()))
}

/// A `header` frame without its crash count, if it has one. A client that saw it could publish it with another message.
pub fn without_crash_count(header: &[u8]) -> Option<Vec<u8>> {
    let header = Header::parse(header).ok().filter(|header| header.headers().get(CRASHES).is_some())?;
    let headers = header.headers().without(&[CRASHES]).ok()?;
    Some(header.encode_with(headers.as_table()))
}

/// The crash count in a `header` frame.
pub fn crash_count(header: &[u8]) -> Option<CrashCount> {
    Header::parse(header).ok()?.headers().get(CRASHES)?.as_table().map(CrashCount::read)
}

/// Whether these are the headers of a copy of a message that a consumer has had.
pub fn is_redelivery(headers: Table<'_>) -> bool {
    headers.get(REDELIVERED).is_some()
}

/// How many of its deliveries a quorum queue has counted against a message.
pub fn delivery_count(message: &Message) -> u64 {
    let count = || Header::parse(message.header()).ok()?.headers().get(DELIVERY_COUNTS[0])?.as_integer();
    count().and_then(|count| count.try_into().ok()).unwrap_or(0)
}

/// Where a message was first published to. For a replayed message, its headers say.
#[inline]
pub fn first_origin<'a>(delivered: Origin<'a>, header: &'a [u8]) -> Origin<'a> {
    copied_from(delivered, header).map_or(delivered, |(origin, _)| origin)
}

/// For a copy that riprap has sent to a consumer's queue, the first origin, and whether a consumer has had the original.
#[inline]
pub fn copied_from<'a>(delivered: Origin<'a>, header: &'a [u8]) -> Option<(Origin<'a>, bool)> {
    let headers = delivered.exchange.is_empty().then(|| Header::parse(header))?.ok()?.headers();
    // A parked copy has these headers too, but was sent to the dead-letter queue.
    let queue = headers.get(QUEUE)?.as_string()?;
    let origin = recorded_origin(headers).filter(|_| queue == delivered.routing_key)?;
    Some((origin, is_redelivery(headers)))
}

/// Whether the broker has dead-lettered this message from `queue` before.
pub fn was_dead_lettered(message: &Message, queue: &[u8]) -> bool {
    Header::parse(message.header()).is_ok_and(|header| death_in(header.headers(), queue).is_some())
}

/// Whether it is a copy that the broker would dead-letter under the name of `queue`, which may be bound to nothing,
/// instead of its own routing key. A copy that has come back from there shows that the name works.
pub fn has_lost_its_key(message: &Message, queue: &[u8]) -> bool {
    let Ok(header) = Header::parse(message.header()) else { return false };
    let headers = header.headers();
    let death_key = || death_in(headers, queue)?.get("routing-keys")?.elements().next()?.as_string();
    headers.get(QUEUE).and_then(Value::as_string) == Some(queue)
        && recorded_origin(headers).is_some_and(|origin| origin.routing_key != queue)
        && death_key() != Some(queue)
}

fn death_in<'a>(headers: Table<'a>, queue: &[u8]) -> Option<Table<'a>> {
    let mut deaths = headers.get("x-death")?.elements().filter_map(Value::as_table);
    deaths.find(|death| death.get("queue").and_then(Value::as_string) == Some(queue))
}

fn recorded_origin(headers: Table<'_>) -> Option<Origin<'_>> {
    origin(headers.get(EXCHANGE)?, headers.get(ROUTING_KEY)?)
}

fn origin<'a>(exchange: Value<'a>, routing_key: Value<'a>) -> Option<Origin<'a>> {
    let name = |value: Value<'a>| value.as_string().filter(|name| name.len() <= MAX_NAME);
    Some(Origin { exchange: name(exchange)?, routing_key: name(routing_key)? })
}

/// Makes a message safe to republish: persistent, with `expiration`, `user_id` and `CC` moved to riprap's headers,
/// since they could expire it, get it refused or route it to more queues. Values moved earlier are kept.
fn copy<'a>(
    mut header: Header<'a>,
    queue: &[u8],
    origin: Option<Origin<'_>>,
) -> Result<(Header<'a>, TableBuf), Malformed> {
    header.replace(Property::DeliveryMode, Some(PERSISTENT));
    let cc = header.headers().get("CC");
    let mut take = |property| header.replace(property, None).map(Value::string);
    let moved = [(EXPIRATION, take(Property::Expiration)), (USER_ID, take(Property::UserId)), (CC, cc)];
    let moved = moved.iter().filter_map(|&(key, value)| Some((key, value?)));

    let mut stale = vec![FORMAT, QUEUE, EXCHANGE, ROUTING_KEY, ATTEMPTS, REASON, FAILED_AT];
    stale.extend([FIRST_FAILED_AT, CAUSE, CONSUMER, SQLSTATE, HTTP_STATUS, HTTP_BODY]);
    stale.extend([ATTEMPT_HEADER, REDELIVERED, CRASHES, PARKED_AT, "CC", "BCC"]);
    stale.extend(moved.clone().map(|(key, _)| key));
    let mut headers = header.headers().without(&stale)?;
    record_origin(&mut headers, queue, origin);
    moved.for_each(|(key, value)| headers.push(key, value));
    Ok((header, headers))
}

/// Moves to riprap's headers only what would go wrong: `CC`, and a `user_id` that is not the publisher's.
fn unchanged<'a>(message: &'a Message, user: Option<&[u8]>) -> Result<(Header<'a>, TableBuf), Malformed> {
    let mut header = Header::parse(message.header())?;
    let other_user = header.get(Property::UserId).filter(|&id| Some(id) != user);
    if other_user.is_some() {
        header.replace(Property::UserId, None);
    }
    let moved = [(USER_ID, other_user.map(Value::string)), (CC, header.headers().get("CC"))];
    let moved = moved.iter().filter_map(|&(key, value)| Some((key, value?)));
    let stale = ["CC", "BCC"].into_iter().chain(DELIVERY_COUNTS).chain(moved.clone().map(|(key, _)| key));
    let mut headers = header.headers().without(&Vec::from_iter(stale))?;
    moved.for_each(|(key, value)| headers.push(key, value));
    Ok((header, headers))
}

pub fn record_origin(headers: &mut TableBuf, queue: &[u8], origin: Option<Origin<'_>>) {
    headers.push_count(FORMAT, VERSION);
    headers.push(QUEUE, Value::string(queue));
    if let Some(origin) = origin {
        headers.push(EXCHANGE, Value::string(origin.exchange));
        headers.push(ROUTING_KEY, Value::string(origin.routing_key));
    }
}
