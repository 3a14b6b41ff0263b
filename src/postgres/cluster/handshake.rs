//! Logging in to a server, and querying its role, start time and timeline.

use std::time::Instant;

use super::activity::Process;
use super::authentication::Authentication;
use super::choice::Identity;
use super::connection::{Condition, Connection, DialError, Exchange};
use super::dial::Peer;
use super::position::Position;
use super::profile::{Depth, Profile, SYSTEM};
use super::queries::{Queries, first_value, values};
use super::sockets::SocketHandle;
use super::timeline;
use crate::config::{Route, ServerTls, Target};
use crate::net::{Stream, accounts};
use crate::postgres::auth::{Credential, ServerCheck};
use crate::postgres::continuity;
use crate::postgres::session::Reported;
use crate::postgres::wire::backend::{BACKEND_KEY, CancelKey, ERROR, PARAMETER_STATUS, READY};
use crate::postgres::wire::startup::Startup;
use crate::postgres::wire::{Notice, frontend, number};

const STATE: &str = "SELECT pg_is_in_recovery(), encode(timestamptz_send(pg_postmaster_start_time()), 'hex'), \
    pg_backend_pid(), (extract(epoch FROM now()) * 1e6)::int8";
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

/// What a login learns of its server and its backend.
struct Findings {
    identity: Identity,
    check: ServerCheck,
    is_standby: bool,
    process: Option<Process>,
    profile: Box<Profile>,
}

pub(super) async fn log_in(
    mut stream: Stream,
    peer: Peer,
    opened: Instant,
    login: &Login,
    Needs { index, target }: Needs,
    tls: &ServerTls,
) -> Result<Connection, DialError> {
    let (startup, address) = (login.on_server(), peer.address);
    let authentication = Authentication::new(&startup.user, &login.credential, &stream, tls);
    let mut exchange = Exchange::new(&mut stream);
    startup.write(&mut exchange.out);
    let mut check = authentication.run(&mut exchange).await?;
    let (reported, key) = read_greeting(&mut exchange).await?;
    // Where `system_user` cannot be asked, a role with the name of riprap's system user is taken for a `peer` rule.
    let can_ask = reported.major_version() >= 16 && startup.replication.is_none();
    if check == ServerCheck::Nothing && address.is_unix() && !can_ask {
        let is_own = accounts::is_own_name(&startup.user);
        check = if is_own { ServerCheck::Riprap } else { ServerCheck::RiprapOrNothing(address) };
    }
    // Postgres 13 does not report this.
    let is_standby = match reported.get(b"in_hot_standby") {
        None if startup.replication.is_some() => is_read_only_by_recovery(&mut exchange).await?,
        reported => reported == Some(b"on"),
    };
    let mut findings = Findings {
        identity: Identity { index, address, started: None, timeline: None },
        check,
        is_standby,
        process: None,
        profile: Box::default(),
    };
    if startup.replication.is_none() {
        findings.query(&mut Queries::new(&mut exchange, &reported), login, target, key.pid).await?;
    } else if target != Target::Any && !findings.is_standby {
        findings.identity.timeline = timeline::identify_system(&mut exchange).await?;
    }
    let Findings { identity, check, is_standby, process, profile } = findings;
    if target == Target::Primary && is_standby {
        exchange.out.push(frontend::TERMINATE);
        let _ = exchange.next().await;
        let why = "it is a standby, and the target is the primary".into();
        return Err(DialError::Unreachable { why, condition: Condition::Standby(Box::new(identity)) });
    }
    exchange.end()?;
    let handle = SocketHandle::new(&stream, identity.clone())?;
    Ok(Connection { stream, handle, peer, key, reported, check, identity, process, is_standby, opened, profile })
}

/// Reads what the server sends between the authentication and its first ReadyForQuery.
async fn read_greeting(exchange: &mut Exchange<'_>) -> Result<(Reported, CancelKey), DialError> {
    let (mut reported, mut key) = (Reported::default(), CancelKey::default());
    loop {
        match exchange.next().await? {
            (PARAMETER_STATUS, body) => reported.note(&body),
            (BACKEND_KEY, body) => key = CancelKey::parse(&body).unwrap_or_default(),
            (ERROR, body) => return Err(Notice::parse(&body).into()),
            (READY, _) => return Ok((reported, key)),
            _ => {}
        }
    }
}

/// Tells a standby without SQL, unless its transactions are read-only by default anyway.
async fn is_read_only_by_recovery(exchange: &mut Exchange<'_>) -> Result<bool, DialError> {
    frontend::query(&mut exchange.out, b"SHOW transaction_read_only");
    frontend::query(&mut exchange.out, b"SHOW default_transaction_read_only");
    let (actual, default) = (first_value(exchange.answer().await?), first_value(exchange.answer().await?));
    Ok(*actual == *b"on" && *default == *b"off")
}

impl Findings {
    /// Adds what only SQL can tell. `pid` is the one that the server announced.
    async fn query(
        &mut self,
        queries: &mut Queries<'_, '_>,
        login: &Login,
        target: Target,
        pid: i32,
    ) -> Result<(), DialError> {
        let (reading, system) = match login.depth {
            Depth::Defaults => Profile::read_defaults(queries).await?,
            Depth::Nothing | Depth::Fingerprint => Default::default(),
        };
        let [backend, catalog] = match login.depth {
            Depth::Nothing => Default::default(),
            Depth::Fingerprint | Depth::Defaults => Profile::queries(queries.version()),
        };
        // Each of these has a row only in its role. A standby may be promoted during this login, so its query goes first.
        let (version, reads_run) = (queries.version(), login.depth == Depth::Fingerprint);
        let as_primary = reads_run.then(|| continuity::Reading::query(version));
        let as_standby = (reads_run && target.uses_standbys()).then(|| continuity::Reading::query_on_standby(version));
        let [as_primary, as_standby] = [as_primary, as_standby].map(Option::unwrap_or_default);
        let [wal_file, system_id] = if target == Target::Any { [""; 2] } else { [timeline::QUERY, SYSTEM] };
        let position = if target.uses_standbys() { Position::QUERY } else { "" };
        let may_be_peer = self.check == ServerCheck::Nothing && self.identity.address.is_unix();
        let system_user = if may_be_peer { SYSTEM_USER } else { "" };
        let sql = [STATE, wal_file, system_id, &backend, &catalog, &as_standby, &as_primary, position, system_user];
        let [state, wal_file, system_id, backend, catalog, as_standby, as_primary, position, system_user] =
            queries.run(sql).await?;

        if values(system_user?).next().is_some() {
            self.check = ServerCheck::Riprap;
        }
        self.take_state(values(state?), pid);
        let system_id = first_value(system_id);
        if !self.is_standby {
            self.identity.timeline = timeline::read(queries, wal_file, system_id.clone()).await?;
        }
        let has_chosen_role =
            login.startup.settings.iter().any(|(name, _)| [ROLE, SESSION_AUTHORIZATION].contains(&&**name));
        *self.profile = Profile {
            reading,
            system,
            run: as_primary.iter().chain(&as_standby).flatten().find_map(|row| continuity::Reading::parse(row, pid)),
            position: position.ok().and_then(|rows| Position::parse(rows.first()?, system_id)),
            ..Profile::new([backend, catalog], pid, has_chosen_role)?
        };
        Ok(())
    }

    /// Takes the values of [`STATE`].
    fn take_state(&mut self, mut state: impl Iterator<Item = Box<[u8]>>, pid: i32) {
        self.is_standby = state.next().is_some_and(|recovering| *recovering == *b"t");
        self.identity.started = state.next();
        let (own_pid, alive_at) = (state.next().and_then(|it| number(&it)), state.next().and_then(|it| number(&it)));
        self.process = alive_at.filter(|_| own_pid == Some(pid)).map(|alive_at| Process { pid, alive_at });
    }
}
