//! A connection's first packets: TLS, and whether it is a client or a cancel.

use std::io;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;

use crate::net::Stream;
use crate::postgres::wire::startup::{ALPN, MAX_PACKET, Packet, TLS_HANDSHAKE};
use crate::postgres::wire::{Notice, SqlState};

/// Reads up to a startup or cancel packet, or the error that the peer is to be sent.
///
/// It never reads ahead, so bytes sent in the clear cannot pass as encrypted ones.
pub(super) async fn open(socket: TcpStream, acceptor: &TlsAcceptor) -> io::Result<(Stream, Result<Packet, Notice>)> {
    let mut first = [0];
    if socket.peek(&mut first).await? == 0 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    let mut stream = if first == [TLS_HANDSHAKE] {
        let stream = acceptor.accept(socket).await?;
        if stream.get_ref().1.alpn_protocol() != Some(ALPN) {
            return Ok((
                Stream::tls(stream),
                Err(violation("a direct TLS connection must ask for \"postgresql\" through ALPN")),
            ));
        }
        Stream::tls(stream)
    } else {
        Stream::Plain(socket)
    };
    let mut has_declined_gss = false;
    loop {
        stream = match (read_packet(&mut stream).await, stream) {
            (Ok(Packet::Ssl), Stream::Plain(mut socket)) => {
                socket.write_all(b"S").await?;
                Stream::tls(acceptor.accept(socket).await?)
            }
            (Ok(Packet::Gss), Stream::Plain(mut socket)) if !std::mem::replace(&mut has_declined_gss, true) => {
                socket.write_all(b"N").await?;
                Stream::Plain(socket)
            }
            (packet, stream) => return Ok((stream, packet)),
        };
    }
}

async fn read_packet(stream: &mut Stream) -> Result<Packet, Notice> {
    let cut_off = |_| violation("incomplete startup packet");
    let length = stream.read_u32().await.map_err(cut_off)? as usize;
    if !(8..=MAX_PACKET).contains(&length) {
        return Err(violation(&format!(
            "invalid length of startup packet: {length} bytes, where 8 to {MAX_PACKET} are allowed"
        )));
    }
    let mut body = vec![0; length - 4];
    stream.read_exact(&mut body).await.map_err(cut_off)?;
    Packet::parse(&body)
}

pub(super) fn violation(message: &str) -> Notice {
    Notice::fatal(SqlState::PROTOCOL_VIOLATION, message)
}
