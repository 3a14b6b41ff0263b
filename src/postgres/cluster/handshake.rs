//! Logging in to a server, and querying its role, start time and timeline.

use std::time::Instant;

use super::activity::Process;
use super::authentication::Authentication;
use super::choice::{Identity, Timeline};
use super::connection::{Connection, DialError, Exchange, Peer};
use super::position::Position;
use super::profile::{Depth, Profile, SYSTEM};
use super::queries::{Answer, Queries, values};
use super::sockets::SocketHandle;
use crate::config::{Route, ServerTls, Target};
use crate::net::{Stream, accounts};
use crate::postgres::auth::{Credential, ServerCheck};
use crate::postgres::continuity;
use crate::postgres::session::Reported;
use crate::postgres::wire::backend::{BACKEND_KEY, CancelKey, ERROR, PARAMETER_STATUS, READY};
use crate::postgres::wire::frontend;
use crate::postgres::wire::startup::Startup;
use crate::postgres::wire::{Notice, text};

const STATE: &str = "SELECT pg_is_in_recovery(), encode(timestamptz_send(pg_postmaster_start_time()), 'hex'), \
    pg_backend_pid(), (extract(epoch FROM now()) * 1e6)::int8";
/// The control file's timeline lags behind a promotion, and the WAL file's name does not.
const TIMELINE: &str = "SELECT pg_walfile_name(pg_current_wal_lsn()) WHERE NOT pg_is_in_recovery()";
/// Has a row if the server checked an identity, as `peer` does and `trust` does not.
const SYSTEM_USER: &str = "SELECT 1 WHERE system_user IS NOT NULL";
const ROLE: &[u8] = b"role";
const SESSION_AUTHORIZATION: &[u8] = b"session_authorization";

pub struct Login {
    /// With the names that the client gave. The route may have others for the server.
    pub startup: Startup,
    pub credential: Credential,
    pub route: Route,
    pub depth: Depth,
}

#[derive(Clone, Copy)]
pub(super) struct Needs {
    /// The server's index in `servers`.
    pub index: usize,
    pub target: Target,
}

impl Login {
    fn on_server(&self) -> Startup {
        let Self { startup, route, .. } = self;
        let (user, database) = (route.user_on_server(&startup.user), route.database_on_server(&startup.database));
        Startup { user: user.into(), database: database.into(), ..startup.clone() }
    }

    /// Whether both are of one user to one database.
    pub fn is_like(&self, other: &Self) -> bool {
        (&self.startup.user, &self.startup.database) == (&other.startup.user, &other.startup.database)
    }
}

pub(super) async fn log_in(
    mut stream: Stream,
    peer: Peer,
    opened: Instant,
    login: &Login,
    needs: Needs,
    tls: &ServerTls,
) -> Result<Connection, DialError> {
    let (startup, target) = (login.on_server(), needs.target);
    let authentication = Authentication::new(&startup.user, &login.credential, &stream, tls);
    let mut exchange = Exchange::new(&mut stream);
    startup.write(&mut exchange.out);
    let mut check = authentication.run(&mut exchange).await?;
    let (mut reported, mut key) = (Reported::default(), CancelKey::default());
    loop {
        match exchange.next().await? {
            (PARAMETER_STATUS, body) => reported.note(&body),
            (BACKEND_KEY, body) => key = CancelKey::parse(&body).unwrap_or_default(),
            (ERROR, body) => return Err(Notice::parse(&body).into()),
            (READY, _) => break,
            _ => {}
        }
    }
    // Where `system_user` cannot be asked, a role with the name of riprap's system user is taken for a `peer` rule.
    let can_ask = reported.major_version() >= 16 && login.startup.replication.is_none();
    if check == ServerCheck::Nothing && peer.address.is_unix() && !can_ask {
        let is_own = accounts::is_own_name(&startup.user);
        check = if is_own { ServerCheck::Riprap } else { ServerCheck::RiprapOrNothing(peer.address) };
    }
    let mut identity = Identity { index: needs.index, address: peer.address, started: None, timeline: None };
    let mut is_standby = reported.get(b"in_hot_standby") == Some(b"on");
    let (mut profile, mut process) = (Box::<Profile>::default(), None);
    if login.startup.replication.is_none() {
        let mut queries = Queries::new(&mut exchange, &reported);
        let (reading, system) = match login.depth {
            Depth::Defaults => Profile::read_defaults(&mut queries).await?,
            Depth::Nothing | Depth::Fingerprint => Default::default(),
        };
        let [backend, catalog] = match login.depth {
            Depth::Nothing => Default::default(),
            Depth::Fingerprint | Depth::Defaults => Profile::queries(queries.version()),
        };
        // A standby may be promoted during this login.
        let run = match target {
            _ if login.depth != Depth::Fingerprint => String::new(),
            Target::Any if is_standby => String::new(),
            Target::Standby | Target::PreferStandby if is_standby => {
                continuity::Reading::query_on_standby(queries.version())
            }
            _ => continuity::Reading::query(queries.version()),
        };
        let [file, id] = if target == Target::Any { [""; 2] } else { [TIMELINE, SYSTEM] };
        let position = if target.uses_standbys() { Position::QUERY } else { "" };
        let may_be_peer = check == ServerCheck::Nothing && peer.address.is_unix() && queries.version() >= 16;
        let system_user = if may_be_peer { SYSTEM_USER } else { "" };
        let [state, file, id, backend, catalog, run, position, system_user] =
            queries.run([STATE, file, id, &backend, &catalog, &run, position, system_user]).await?;
        if may_be_peer && values(system_user?).next().is_some() {
            check = ServerCheck::Riprap;
        }
        let (mut state, system_id) = (values(state?), first_value(id));
        is_standby = state.next().is_some_and(|recovering| *recovering == *b"t");
        (identity.started, identity.timeline) = (state.next(), timeline(file, system_id.clone()));
        let mut number = || text(&state.next()?).parse::<i64>().ok();
        let alive_at = number().filter(|pid| *pid == i64::from(key.pid)).and_then(|_| number());
        process = alive_at.map(|alive_at| Process { pid: key.pid, alive_at });
        let has_chosen_role =
            login.startup.settings.iter().any(|(name, _)| [ROLE, SESSION_AUTHORIZATION].contains(&&**name));
        *profile = Profile { reading, system, ..Profile::new([backend, catalog], key.pid, has_chosen_role)? };
        profile.run = run.ok().and_then(|rows| continuity::Reading::parse(rows.first()?, key.pid));
        profile.position = position.ok().and_then(|rows| Position::parse(rows.first()?, system_id));
    } else if target != Target::Any && !is_standby {
        frontend::query(&mut exchange.out, b"IDENTIFY_SYSTEM");
        let mut row = values(exchange.answer().await?.unwrap_or_default());
        let (system, id) = (row.next(), row.next().and_then(|id| text(&id).parse().ok()));
        identity.timeline = system.zip(id).map(|(system, id)| Timeline { system, id });
    }
    if target == Target::Primary && is_standby {
        exchange.out.push(frontend::TERMINATE);
        let _ = exchange.next().await;
        return Err(DialError::unreachable("it is a standby, and the target is the primary"));
    }
    exchange.end()?;
    let handle = SocketHandle::new(&stream, identity.clone())?;
    Ok(Connection { stream, handle, peer, key, reported, check, identity, process, is_standby, opened, profile })
}

fn first_value(answer: Answer) -> Box<[u8]> {
    values(answer.unwrap_or_default()).next().unwrap_or_default()
}

/// Some hosted servers deny these functions. Servers with no system identifier count as one system.
fn timeline(file: Answer, system: Box<[u8]>) -> Option<Timeline> {
    let file = first_value(file);
    let id = file.get(..8).and_then(|digits| u32::from_str_radix(&text(digits), 16).ok());
    id.map(|id| Timeline { system, id })
}
