//! Moves bytes between a socket and a relay, without copying large frames.

use std::io::{self, ErrorKind, IoSlice};
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};

use smallvec::SmallVec;
use tokio::io::{AsyncReadExt, AsyncWrite};

use crate::amqp::relay::Relay;
use crate::amqp::wire::{LOOKAHEAD, NextRead, Output};
use crate::net::Stream;

/// The most slices in one write.
const MAX_SLICES: usize = 16;

/// Reads once, in the way that `next_read` asks for, and calls `take`. The end of the stream is an error.
#[inline]
pub(super) fn poll_receive(
    stream: &mut Stream,
    cx: &mut Context<'_>,
    relay: &mut Relay,
    next_read: fn(&mut Relay) -> NextRead<'_>,
    take: impl FnOnce(&mut Relay, &[u8]),
) -> Poll<io::Result<()>> {
    let mut lookahead;
    let (count, bytes) = match next_read(relay) {
        NextRead::Any => return stream.poll_receive(cx, |bytes| take(relay, bytes)),
        NextRead::Into(frame) => (ready!(pin!(stream.read_buf(frame)).poll(cx))?, None),
        NextRead::Short => {
            lookahead = [0; LOOKAHEAD];
            let count = ready!(pin!(stream.read(&mut lookahead)).poll(cx))?;
            (count, lookahead.get(..count))
        }
    };
    if count == 0 {
        return Poll::Ready(Err(ErrorKind::UnexpectedEof.into()));
    }
    take(relay, bytes.unwrap_or_default());
    Poll::Ready(Ok(()))
}

/// Returns whether `pending` got shorter.
#[inline]
pub(super) fn write(stream: Option<&mut Stream>, pending: &mut Output, cx: &mut Context<'_>) -> bool {
    let before = pending.len();
    if let Some(Poll::Ready(Err(_))) = stream.map(|stream| poll_send(stream, pending, cx)) {
        // The read will fail too, after any frames that the peer did send, such as acks.
        pending.clear();
    }
    pending.len() < before
}

#[inline]
fn poll_send(stream: &mut Stream, pending: &mut Output, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
    while pending.has_shared() {
        let written = {
            let slices: SmallVec<[_; MAX_SLICES]> = pending.slices().take(MAX_SLICES).map(IoSlice::new).collect();
            ready!(Pin::new(&mut *stream).poll_write_vectored(cx, &slices))?
        };
        if written == 0 {
            return Poll::Ready(Err(ErrorKind::WriteZero.into()));
        }
        pending.consume(written);
    }
    stream.poll_send(cx, pending.contiguous())
}
