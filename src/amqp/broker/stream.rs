//! A socket that is read one frame at a time, for logins and riprap's own requests.

use std::future::poll_fn;
use std::io;
use std::mem;
use std::net::SocketAddr;
use std::task::Poll;

use super::Error;
use crate::amqp::wire::{Frame, Kind, Malformed, Method, frame};
use crate::net::{Buffer, Stream};

pub struct FrameStream {
    socket: Stream,
    input: Buffer,
    /// The size of the current frame, at the start of `input`.
    frame_len: usize,
    pub output: Buffer,
    /// The size of the largest frame to accept.
    pub limit: usize,
}

impl FrameStream {
    pub fn new(socket: Stream) -> Self {
        Self { socket, input: Buffer::default(), frame_len: 0, output: Buffer::default(), limit: frame::DEFAULT_MAX }
    }

    pub fn local_address(&self) -> io::Result<SocketAddr> {
        self.socket.socket().tcp().ok_or(io::ErrorKind::Unsupported)?.local_addr()
    }

    /// Buffers a method, to be written during the next read.
    pub fn send(&mut self, channel: u16, method: Method<'_>) {
        method.write(channel, &mut self.output);
    }

    pub async fn flush(&mut self) -> io::Result<()> {
        self.socket.send(&mut self.output).await
    }

    /// Writes while it reads, since the peer may not read until its own write is done.
    async fn read_more(&mut self) -> io::Result<()> {
        poll_fn(|cx| {
            if let Poll::Ready(Err(_)) = self.socket.poll_send(cx, &mut self.output) {
                // The read will fail too, after any frames that the peer did send.
                self.output.clear();
            }
            self.socket.poll_receive(cx, |bytes| self.input.push(bytes))
        })
        .await
    }

    pub async fn protocol_header(&mut self) -> io::Result<[u8; 8]> {
        loop {
            if let Some(&protocol_header) = self.input.first_chunk() {
                self.input.consume(protocol_header.len());
                return Ok(protocol_header);
            }
            self.read_more().await?;
        }
    }

    /// Waits for a frame other than a heartbeat, and makes it the current frame.
    pub async fn advance(&mut self) -> Result<(), Error> {
        self.input.consume(mem::take(&mut self.frame_len));
        while self.frame_len == 0 {
            match Frame::parse(&self.input, self.limit)?.map(|it| (it.kind, it.bytes.len())) {
                Some((Kind::Heartbeat, size)) => self.input.consume(size),
                Some((_, size)) => self.frame_len = size,
                None => self.read_more().await?,
            }
        }
        Ok(())
    }

    pub fn frame(&self) -> Result<Frame<'_>, Malformed> {
        Frame::parse(&self.input, self.limit)?.ok_or(Malformed::Expected("a frame"))
    }

    /// The current frame, which must be a method.
    pub fn method(&self) -> Result<Method<'_>, Malformed> {
        Method::of(self.frame()?)?.ok_or(Malformed::Expected("a method"))
    }

    pub async fn next_method(&mut self) -> Result<Method<'_>, Error> {
        self.advance().await?;
        Ok(self.method()?)
    }

    /// The socket, the input after the current frame, and the unsent output.
    pub fn into_parts(mut self) -> (Stream, Buffer, Buffer) {
        self.input.consume(self.frame_len);
        (self.socket, self.input, self.output)
    }

    pub async fn close(self) {
        self.socket.close(self.output).await;
    }
}
