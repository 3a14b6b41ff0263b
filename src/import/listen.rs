//! Where clients connect.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use super::document::Table;
use super::entry::{Entry, Error};
use super::machine::{Machine, Paths};
use super::notes::Notes;
use super::parameters::Parameters;

const DEFAULT_PORT: u16 = 6432;
const DEFAULT_FOLDER: &str = "/tmp";
const MAX_ADDRESSES: usize = 31;

/// Gives the folder of the Unix socket, which is also where PgBouncer looks for a server that has no host.
pub(super) fn translate(
    general: &mut Parameters,
    paths: &Paths<'_>,
    postgres: &mut Table,
    notes: &mut Notes,
) -> Result<Option<String>, Error> {
    let port = general.read("listen_port", |entry| entry.port(Some(entry.number()?)))?.unwrap_or(DEFAULT_PORT);
    let addresses = general.read("listen_addr", |entry| addresses(entry, paths.machine()))?.unwrap_or_default();
    let folder = match general.take("unix_socket_dir") {
        None => Some(DEFAULT_FOLDER.to_owned()),
        Some(entry) if entry.text().is_empty() => None,
        Some(entry) if entry.text().starts_with('@') => {
            notes.dropped(
                &entry,
                "riprap has no abstract Unix sockets; add a folder to listen, and point clients at it",
            );
            None
        }
        Some(entry) => Some(paths.find(&entry, notes)?),
    };
    let mut listen: Vec<_> = addresses.iter().map(|address| SocketAddr::new(*address, port).to_string()).collect();
    // A folder takes the port of the first address.
    listen.extend(folder.iter().map(|it| if addresses.is_empty() { format!("{it}:{port}") } else { it.clone() }));
    if listen.is_empty() {
        return Err(Error::new("neither listen_addr nor unix_socket_dir names a place to listen at; set one"));
    }
    postgres.set("listen", listen);
    let mode = general.read("unix_socket_mode", Entry::number)?.map(|mode| format!("{:04o}", mode & 0o777));
    postgres.set_some("socket_mode", mode);
    postgres.set_some("socket_group", general.take_text("unix_socket_group").as_ref().map(Entry::text));
    let adds_host = general.read("application_name_add_host", Entry::flag)?;
    postgres.set_some("application_name_add_host", adds_host.filter(|adds| *adds));
    Ok(folder)
}

/// PgBouncer skips the addresses of a name at which it cannot listen, and those that overlap.
fn addresses(entry: &Entry, machine: &dyn Machine) -> Result<Vec<IpAddr>, Error> {
    let names: Vec<_> = entry.text().split(',').map(str::trim).filter(|name| !name.is_empty()).collect();
    if names.len() > MAX_ADDRESSES {
        return Err(entry.error(format!("list at most {MAX_ADDRESSES} addresses")));
    }
    let mut all = Vec::new();
    for name in names {
        let mut found = match name.trim_start_matches('[').trim_end_matches(']').parse() {
            Ok(address) => vec![address],
            Err(_) if name == "*" => vec![Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()],
            Err(_) => machine.resolve(name),
        };
        if found.is_empty() {
            return Err(entry.error("one of its names has no address here; write IP addresses, with commas between"));
        } else if found.len() > 1 && found.iter().any(|address| machine.can_listen_on(*address)) {
            found.retain(|address| machine.can_listen_on(*address));
        }
        all.append(&mut found);
    }
    all.sort_unstable();
    all.dedup_by(|next, first| next == first || (first.is_unspecified() && first.is_ipv4() == next.is_ipv4()));
    Ok(all)
}
