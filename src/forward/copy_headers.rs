//! The headers that a forward adds to a message before the parker copies it.

use crate::amqp::Message;
use crate::amqp::parking::format::{QUEUE, record_origin};
use crate::amqp::wire::{Header, TableBuf, Value};

/// Tells a forward which of its messages a copy is a copy of.
const COPY: &str = "x-riprap-copy";

pub(super) fn copy_id(message: &Message) -> Option<u64> {
    Header::parse(message.header()).ok()?.headers().get(COPY)?.as_integer()?.try_into().ok()
}

/// Whether `riprap dlq replay` sent it. A forward's own copies name their queue too.
pub(super) fn was_replayed(message: &Message) -> bool {
    let headers = Header::parse(message.header()).map(|header| header.headers());
    headers.is_ok_and(|headers| headers.get(QUEUE).is_some() && headers.get(COPY).is_none())
}

/// The message to put back in its queue. Without an `id`, no forward recognises it.
pub(super) fn for_return(message: &Message, id: Option<u64>) -> Message {
    let id = id.map_or(-1, u64::cast_signed);
    rewrite(message, |headers| headers.push(COPY, Value { kind: b'l', bytes: &id.to_be_bytes() }))
}

/// If a copy in `copied_to` has taken the message's place, a reject would dead-letter that copy. The parker learns this
/// from the headers that the copy has.
pub(super) fn for_parking(message: &Message, copied_to: Option<&[u8]>) -> Message {
    rewrite(message, |headers| {
        if let Some(queue) = copied_to.filter(|_| headers.as_table().get(QUEUE).is_none()) {
            record_origin(headers, queue, Some(message.origin()));
        }
    })
}

/// A malformed header frame is left for the parker to report.
fn rewrite(message: &Message, add: impl FnOnce(&mut TableBuf)) -> Message {
    let header = Header::parse(message.header()).and_then(|header| {
        let mut headers = header.headers().without(&[COPY])?;
        add(&mut headers);
        Ok(header.encode_with(headers.as_table()))
    });
    message.with_header(header.as_deref().unwrap_or(message.header()))
}
