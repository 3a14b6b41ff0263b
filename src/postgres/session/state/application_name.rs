//! Keeps a client's address at the end of its `application_name`, in PgBouncer's form: `NAME - HOST:PORT`.

use std::net::SocketAddr;

use memchr::memmem;

use super::Settings;
use crate::net::ClientAddress;
use crate::postgres::wire::MAX_NAME;
use crate::postgres::wire::startup::Parameter;

pub const NAME: &[u8] = b"application_name";
const SEPARATOR: &[u8] = b" - ";

/// Adds the address to the name among a client's startup parameters.
pub fn add_host(parameters: &mut Vec<Parameter>, client: ClientAddress) {
    let host = match client {
        ClientAddress::Ip { ip, port } => SocketAddr::new(ip, port).to_string(),
        ClientAddress::Unix { uid } => format!("unix(uid={uid})"),
    };
    let name = parameters.extract_if(.., |(name, _)| **name == *NAME).last().unwrap_or_default().1;
    parameters.push((NAME.into(), join(&name, host.as_bytes())));
}

/// `settings`, with the address that [`add_host`] put in the `startup` name, if the client has set a name without it.
pub fn keep_host(settings: Settings, startup: &Settings) -> Settings {
    let (_, host) = split(startup.get(NAME).unwrap_or_default());
    let name = settings.get(NAME).unwrap_or_default();
    if name.len() <= MAX_NAME && split(name).1 == host {
        return settings;
    }
    Settings::new(settings.iter().cloned().chain([(NAME.into(), join(name, host))]))
}

pub fn without_host<'a>(name: &'a [u8], startup: &Settings) -> &'a [u8] {
    let (own, host) = split(name);
    if host == split(startup.get(NAME).unwrap_or_default()).1 { own } else { name }
}

/// The client's own part of a name, and the address.
fn split(name: &[u8]) -> (&[u8], &[u8]) {
    let parts = memmem::rfind(name, SEPARATOR).and_then(|at| name.get(..at).zip(name.get(at + SEPARATOR.len()..)));
    parts.unwrap_or((b"", name))
}

/// The server would cut the address off a long name, and since Postgres 16 it spells other bytes with four each.
fn join(name: &[u8], host: &[u8]) -> Box<[u8]> {
    let room = MAX_NAME.saturating_sub(SEPARATOR.len() + host.len());
    let name = name.iter().take(room).map(|byte| if (b' '..=b'~').contains(byte) { *byte } else { b'?' });
    let name = Vec::from_iter(name);
    [name.as_slice(), if name.is_empty() { &[] } else { SEPARATOR }, host].concat().into()
}
