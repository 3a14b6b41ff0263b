//! The PROXY protocol, with which a load balancer says whose connection it is passing on.

use std::io;
use std::net::SocketAddr;

use ppp::{PartialResult, v1, v2};
use tokio::io::AsyncReadExt;

use super::{ClientAddress, Socket};
use crate::config::Ranges;

const TEXT_PREFIX: &[u8] = b"PROXY ";
const MAX_TEXT_LENGTH: usize = 107;
/// Room for any usual header, so that it takes one look.
const PEEK_SIZE: usize = 512;

#[derive(Debug, PartialEq, Eq)]
pub enum Parsed {
    /// The bytes are the start of a header.
    Partial,
    /// `source` is `None` for the balancer's own connection, such as a health check, and for a client with no IP address.
    Header {
        length: usize,
        source: Option<SocketAddr>,
    },
    NoHeader,
    Invalid(String),
}

#[derive(Debug)]
pub enum Refusal {
    Missing,
    Unlisted,
    Invalid(String),
}

impl Refusal {
    /// `section` is the one that has the setting.
    pub fn message(&self, peer: ClientAddress, section: &str) -> String {
        let setting = format!("{section}.proxy_protocol_from");
        match self {
            Self::Missing => {
                format!("a connection from {peer} must begin with a PROXY header, because {setting} lists it")
            }
            Self::Unlisted => format!("riprap takes no PROXY header from {peer}, because {setting} does not list it"),
            Self::Invalid(why) => format!("the PROXY header from {peer} is invalid: {why}"),
        }
    }
}

/// Waits for the first bytes from `peer`, and gives the client's address. It takes a header off the socket and
/// nothing more, so that TLS can follow, and so that a refusal can be sent in the client's own protocol.
pub async fn identify(
    socket: &mut Socket,
    peer: ClientAddress,
    balancers: &Ranges,
) -> io::Result<Result<ClientAddress, Refusal>> {
    let is_listed = peer.ip().is_some_and(|ip| balancers.contains(ip));
    let (mut taken, mut chunk) = (Vec::new(), [0; PEEK_SIZE]);
    loop {
        let count = socket.peek(&mut chunk).await?;
        let seen = chunk.get_mut(..count).filter(|seen| !seen.is_empty()).ok_or(io::ErrorKind::UnexpectedEof)?;
        let before = taken.len();
        taken.extend_from_slice(seen);
        let (length, outcome) = match (parse(&taken), is_listed) {
            (Parsed::NoHeader, false) => return Ok(Ok(peer)),
            (Parsed::NoHeader, true) => return Ok(Err(Refusal::Missing)),
            (Parsed::Partial, true) => (taken.len(), None),
            (Parsed::Header { length, source }, true) => (length, Some(Ok(source.map_or(peer, Into::into)))),
            (Parsed::Header { length, .. }, false) => (length, Some(Err(Refusal::Unlisted))),
            (Parsed::Invalid(why), true) => return Ok(Err(Refusal::Invalid(why))),
            (Parsed::Invalid(_) | Parsed::Partial, false) => return Ok(Err(Refusal::Unlisted)),
        };
        socket.read_exact(seen.get_mut(..length.saturating_sub(before)).unwrap_or_default()).await?;
        if let Some(outcome) = outcome {
            return Ok(outcome);
        }
    }
}

/// Reads a header of either version at the start of `bytes`.
pub fn parse(bytes: &[u8]) -> Parsed {
    let begins_like = |prefix: &[u8]| bytes.iter().zip(prefix).all(|(byte, expected)| byte == expected);
    if begins_like(TEXT_PREFIX) {
        parse_text(bytes)
    } else if begins_like(v2::PROTOCOL_PREFIX) {
        parse_binary(bytes)
    } else {
        Parsed::NoHeader
    }
}

/// The library is given whole lines only, since it takes some partial ones for invalid.
fn parse_text(bytes: &[u8]) -> Parsed {
    let Some(line) =
        bytes.iter().take(MAX_TEXT_LENGTH).position(|byte| *byte == b'\n').and_then(|end| bytes.get(..=end))
    else {
        let too_long = || Parsed::Invalid(format!("it does not end within {MAX_TEXT_LENGTH} bytes"));
        return if bytes.len() < MAX_TEXT_LENGTH { Parsed::Partial } else { too_long() };
    };
    if line.iter().position(|byte| *byte == b'\r') != line.len().checked_sub(2) {
        return Parsed::Invalid("it must be one line that ends with CR and LF".into());
    }
    let source = match v1::Header::try_from(line).map(|header| header.addresses) {
        Ok(v1::Addresses::Tcp4(it)) => Some((it.source_address, it.source_port).into()),
        Ok(v1::Addresses::Tcp6(it)) => Some((it.source_address, it.source_port).into()),
        // The receiver must ignore the rest of the line.
        _ if line.starts_with(b"PROXY UNKNOWN ") => None,
        Ok(v1::Addresses::Unknown) => None,
        Err(error) => return Parsed::Invalid(error.to_string().replace("\r\n", "\\r\\n")),
    };
    Parsed::Header { length: line.len(), source }
}

fn parse_binary(bytes: &[u8]) -> Parsed {
    let header = match v2::Header::try_from(bytes) {
        Ok(header) => header,
        Err(error) if error.is_incomplete() => return Parsed::Partial,
        Err(error) => return Parsed::Invalid(error.to_string()),
    };
    let source = match (header.command, header.protocol, header.addresses) {
        (v2::Command::Local, ..) | (_, v2::Protocol::Unspecified, _) => None,
        (_, v2::Protocol::Datagram, _) => return Parsed::Invalid("it is for datagrams, not for a stream".into()),
        (.., v2::Addresses::IPv4(it)) => Some((it.source_address, it.source_port).into()),
        (.., v2::Addresses::IPv6(it)) => Some((it.source_address, it.source_port).into()),
        (.., v2::Addresses::Unspecified | v2::Addresses::Unix(_)) => None,
    };
    Parsed::Header { length: header.len(), source }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn binary(command: u8, family: u8, body: &[u8]) -> Vec<u8> {
        [v2::PROTOCOL_PREFIX, &[command, family], &(body.len() as u16).to_be_bytes(), body].concat()
    }

    const IPV4: &[u8] = &[192, 0, 2, 1, 192, 0, 2, 2, 0, 7, 0, 8];

    #[test]
    fn a_header_is_partial_until_its_last_byte_and_takes_nothing_behind_it() {
        let longest = format!("PROXY UNKNOWN {0} {0} 65535 65535\r\n", ["ffff"; 8].join(":"));
        for (header, source) in [
            (b"PROXY TCP4 192.0.2.1 192.0.2.2 7 8\r\n".to_vec(), Some("192.0.2.1:7")),
            (b"PROXY TCP6 2001:db8::1 ::1 7 8\r\n".to_vec(), Some("[2001:db8::1]:7")),
            (b"PROXY UNKNOWN\r\n".to_vec(), None),
            (longest.into_bytes(), None),
            (binary(0x21, 0x11, IPV4), Some("192.0.2.1:7")),
            (binary(0x21, 0x11, &[IPV4, &[4, 0, 2, 0, 0]].concat()), Some("192.0.2.1:7")),
            (binary(0x20, 0x11, IPV4), None),
            (binary(0x20, 0, &[]), None),
            (binary(0x21, 0x31, &[0; 216]), None),
        ] {
            (0..header.len()).for_each(|end| assert_eq!(parse(&header[..end]), Parsed::Partial, "{end} of {header:?}"));
            let expected = Parsed::Header { length: header.len(), source: source.map(|it| it.parse().unwrap()) };
            assert_eq!(parse(&[&header[..], b"\r\nPROXY \xff"].concat()), expected, "{header:?}");
        }
    }

    #[test]
    fn a_bad_header_is_named_for_its_fault() {
        for (header, words) in [
            (b"PROXY TCP4 192.0.2.1 192.0.2.2 7 8\n".to_vec(), "CR and LF"),
            (b"PROXY TCP4 ::1 ::1 7 8\r\n".to_vec(), "invalid IP address for the source"),
            (b"PROXY TCP4 192.0.2.1 192.0.2.2 65536 8\r\n".to_vec(), "invalid TCP port for the source"),
            (b"PROXY UDP4 192.0.2.1 192.0.2.2 7 8\r\n".to_vec(), "invalid protocol"),
            ([TEXT_PREFIX, &[b'x'; 101]].concat(), "107 bytes"),
            (binary(0x31, 0x11, IPV4), "version"),
            (binary(0x22, 0x11, IPV4), "command"),
            (binary(0x21, 0x12, IPV4), "datagrams"),
            (binary(0x21, 0x21, IPV4), "length"),
        ] {
            assert!(matches!(parse(&header), Parsed::Invalid(why) if why.contains(words)), "{words}");
        }
        for first in [&b"\0\0\0\x08"[..], b"AMQP", b"\x16\x03", b"POST /"] {
            assert_eq!(parse(first), Parsed::NoHeader);
        }
    }
}
