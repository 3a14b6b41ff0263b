//! A connection's first packets: TLS negotiation, then a startup or cancel request.

use std::io;

use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};

use crate::net::{Socket, Stream, tls};
use crate::postgres::wire::Notice;
use crate::postgres::wire::startup::{ALPN, MAX_PACKET, Packet, TLS_HANDSHAKE};

/// Room for any usual message of a login, so that each takes one read.
const READ_AHEAD: usize = 1024;

/// A connection that has not logged in yet, with the bytes that were read ahead on it.
pub(super) type LoginStream = BufReader<Stream>;

/// Reads up to a startup or cancel packet. The inner error is to be sent to the client.
pub(super) async fn open(
    socket: Socket,
    tls: Option<&tls::Listener>,
) -> io::Result<(LoginStream, Result<Packet, Notice>)> {
    let buffered = |stream| BufReader::with_capacity(READ_AHEAD, stream);
    let mut first = [0];
    if socket.peek(&mut first).await? == 0 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    // As in Postgres, a Unix socket has no TLS.
    let tls = tls.filter(|_| !socket.is_unix()).map(tls::Listener::acceptor);
    let mut client = if let (Some(tls), [TLS_HANDSHAKE]) = (tls, first) {
        let stream = tls.accept(socket).await?;
        if stream.get_ref().1.alpn_protocol() != Some(ALPN) {
            let error = Notice::violation("a direct TLS connection must ask for \"postgresql\" through ALPN");
            return Ok((buffered(Stream::tls(stream)), Err(error)));
        }
        buffered(Stream::tls(stream))
    } else {
        buffered(Stream::Plain(socket))
    };
    let (mut has_declined_tls, mut has_declined_gss) = (false, false);
    loop {
        let packet = read_packet(&mut client).await;
        match (packet, tls) {
            (packet, _) if client.get_ref().is_tls() => return Ok((client, packet)),
            (Ok(Packet::Ssl), None) if !std::mem::replace(&mut has_declined_tls, true) => {
                client.write_all(b"N").await?
            }
            // An attacker on the path could have injected these bytes, so they must not pass as encrypted.
            (Ok(Packet::Ssl), Some(_)) if !client.buffer().is_empty() => {
                return Ok((client, Err(Notice::violation("unencrypted bytes came behind the request for TLS"))));
            }
            (Ok(Packet::Ssl), Some(tls)) => {
                client.write_all(b"S").await?;
                client = buffered(client.into_inner().accept_tls(tls).await?);
            }
            (Ok(Packet::Gss), _) if !std::mem::replace(&mut has_declined_gss, true) => client.write_all(b"N").await?,
            (packet, _) => return Ok((client, packet)),
        }
    }
}

async fn read_packet(stream: &mut LoginStream) -> Result<Packet, Notice> {
    let incomplete = |_| Notice::violation("incomplete startup packet");
    let length = stream.read_u32().await.map_err(incomplete)? as usize;
    if !(8..=MAX_PACKET).contains(&length) {
        let message = format!("invalid length of startup packet: {length} bytes, where 8 to {MAX_PACKET} are allowed");
        return Err(Notice::violation(message));
    }
    let mut body = vec![0; length - 4];
    stream.read_exact(&mut body).await.map_err(incomplete)?;
    Packet::parse(&body)
}
