//! A connection's first packets: TLS, and whether it is a client or a cancel.

use std::io;

use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;

use crate::net::Stream;
use crate::postgres::wire::startup::{ALPN, MAX_PACKET, Packet, TLS_HANDSHAKE};
use crate::postgres::wire::{Notice, SqlState};

/// Room for any usual message of a login, so that each takes one read.
const READ_AHEAD: usize = 1024;

/// A connection that is not logged in, and the bytes that were read ahead on it.
pub(super) type Newcomer = BufReader<Stream>;

/// Reads up to a startup or cancel packet, or the error that the peer is to be sent.
pub(super) async fn open(socket: TcpStream, acceptor: &TlsAcceptor) -> io::Result<(Newcomer, Result<Packet, Notice>)> {
    let newcomer = |stream| BufReader::with_capacity(READ_AHEAD, stream);
    let mut first = [0];
    if socket.peek(&mut first).await? == 0 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    let mut client = if first == [TLS_HANDSHAKE] {
        let stream = acceptor.accept(socket).await?;
        if stream.get_ref().1.alpn_protocol() != Some(ALPN) {
            let error = violation("a direct TLS connection must ask for \"postgresql\" through ALPN");
            return Ok((newcomer(Stream::tls(stream)), Err(error)));
        }
        newcomer(Stream::tls(stream))
    } else {
        newcomer(Stream::Plain(socket))
    };
    let mut has_declined_gss = false;
    loop {
        let packet = read_packet(&mut client).await;
        match packet {
            _ if client.get_ref().is_tls() => return Ok((client, packet)),
            // Anyone on the path could have put them there, so they must not pass as encrypted.
            Ok(Packet::Ssl) if !client.buffer().is_empty() => {
                return Ok((client, Err(violation("unencrypted bytes came behind the request for TLS"))));
            }
            Ok(Packet::Ssl) => {
                client.write_all(b"S").await?;
                client = newcomer(client.into_inner().accept_tls(acceptor).await?);
            }
            Ok(Packet::Gss) if !std::mem::replace(&mut has_declined_gss, true) => client.write_all(b"N").await?,
            packet => return Ok((client, packet)),
        }
    }
}

async fn read_packet(stream: &mut Newcomer) -> Result<Packet, Notice> {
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
