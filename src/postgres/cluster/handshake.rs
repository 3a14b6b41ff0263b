//! Logging in to a server, and querying its role, start time and timeline.

use std::time::Instant;

use postgres_protocol::authentication::md5_hash;

use super::activity::Process;
use super::choice::{Identity, Timeline};
use super::connection::{Connection, DialError, Exchange, NOT_POSTGRES, Peer};
use super::profile::{Depth, Profile, SYSTEM};
use super::queries::{Answer, Queries, values};
use super::sockets::SocketHandle;
use crate::config::Route;
use crate::net::Stream;
use crate::postgres::auth::scram::{Attempt, ClientSecret, ScramError};
use crate::postgres::auth::{Credential, random};
use crate::postgres::continuity;
use crate::postgres::session::Reported;
use crate::postgres::wire::backend::{AUTHENTICATION, BACKEND_KEY, CancelKey, ERROR, PARAMETER_STATUS, READY, auth};
use crate::postgres::wire::frontend::{self, PASSWORD};
use crate::postgres::wire::startup::Startup;
use crate::postgres::wire::{Notice, Reader, SqlState, text, write};

const STATE: &str = "SELECT pg_is_in_recovery(), encode(timestamptz_send(pg_postmaster_start_time()), 'hex'), \
    pg_backend_pid(), (extract(epoch FROM now()) * 1e6)::int8";
/// The control file's timeline lags behind a promotion, and the WAL file's name does not.
const TIMELINE: &str = "SELECT pg_walfile_name(pg_current_wal_lsn()) WHERE NOT pg_is_in_recovery()";
const ROLE: &[u8] = b"role";
const SESSION_AUTHORIZATION: &[u8] = b"session_authorization";

pub struct Login {
    pub startup: Startup,
    pub credential: Credential,
    pub route: Route,
    pub depth: Depth,
}

#[derive(Clone, Copy)]
pub(super) struct Needs {
    /// The server's index in `servers`.
    pub index: usize,
    pub primary: bool,
}

impl Login {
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
) -> Result<Connection, DialError> {
    let mut exchange = Exchange::new(&mut stream);
    login.startup.write(&mut exchange.out);
    let trusted = authenticate(&mut exchange, login).await?;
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
        let is_pooled = login.depth == Depth::Fingerprint && (needs.primary || !is_standby);
        let run = if is_pooled { continuity::Reading::query(queries.version()) } else { String::new() };
        let [file, id] = if needs.primary { [TIMELINE, SYSTEM] } else { [""; 2] };
        let [state, file, id, backend, catalog, run] = queries.run([STATE, file, id, &backend, &catalog, &run]).await?;
        let mut state = values(state?);
        is_standby = state.next().is_some_and(|recovering| *recovering == *b"t");
        (identity.started, identity.timeline) = (state.next(), timeline(file, id));
        let mut number = || text(&state.next()?).parse::<i64>().ok();
        let alive_at = number().filter(|pid| *pid == i64::from(key.pid)).and_then(|_| number());
        process = alive_at.map(|alive_at| Process { pid: key.pid, alive_at });
        let has_chosen_role =
            login.startup.settings.iter().any(|(name, _)| [ROLE, SESSION_AUTHORIZATION].contains(&&**name));
        *profile = Profile { reading, system, ..Profile::new([backend, catalog], key.pid, has_chosen_role)? };
        profile.run = run.ok().and_then(|rows| continuity::Reading::parse(rows.first()?, key.pid));
    } else if needs.primary && !is_standby {
        frontend::query(&mut exchange.out, b"IDENTIFY_SYSTEM");
        let mut row = values(exchange.answer().await?.unwrap_or_default());
        let (system, id) = (row.next(), row.next().and_then(|id| text(&id).parse().ok()));
        identity.timeline = system.zip(id).map(|(system, id)| Timeline { system, id });
    }
    if needs.primary && is_standby {
        exchange.out.push(frontend::TERMINATE);
        let _ = exchange.next().await;
        return Err(DialError::unreachable("it is a standby, and the target is the primary"));
    }
    exchange.end()?;
    let handle = SocketHandle::new(&stream, identity.clone())?;
    Ok(Connection { stream, handle, peer, key, reported, trusted, identity, process, is_standby, opened, profile })
}

/// Some hosted servers deny these functions. Servers with no system identifier count as one system.
fn timeline(file: Answer, system: Answer) -> Option<Timeline> {
    let [file, system] = [file, system].map(|answer| values(answer.unwrap_or_default()).next().unwrap_or_default());
    let id = file.get(..8).and_then(|digits| u32::from_str_radix(&text(digits), 16).ok());
    id.map(|id| Timeline { system, id })
}

/// Says whether the server asked for no password.
async fn authenticate(exchange: &mut Exchange<'_>, login: &Login) -> Result<bool, DialError> {
    let (step, data) = next_step(exchange).await?;
    match (step, &login.credential) {
        (auth::OK, _) => return Ok(true),
        (auth::CLEARTEXT | auth::MD5 | auth::SASL, Credential::None) => return Err(DialError::NeedsPassword),
        (auth::CLEARTEXT, Credential::Password(password)) => write(&mut exchange.out, PASSWORD, &[password, b"\0"]),
        (auth::MD5, Credential::Password(password)) => {
            let hash = md5_hash(&login.startup.user, password, Reader(&data).array().unwrap_or_default());
            write(&mut exchange.out, PASSWORD, &[hash.as_bytes(), b"\0"]);
        }
        (auth::SASL, Credential::Password(password)) if offers_scram(&data) => {
            scram(exchange, login, ClientSecret::Password(password)).await?
        }
        (auth::SASL, Credential::Keys(keys)) if offers_scram(&data) => {
            scram(exchange, login, ClientSecret::Keys(keys)).await?
        }
        _ => {
            let message = format!("the server asks for authentication method {step}, which riprap cannot answer");
            let hint = "Have pg_hba.conf ask riprap's address for scram-sha-256.";
            return Err(Notice::fatal(SqlState::INVALID_AUTHORIZATION, message).with(Notice::HINT, hint).into());
        }
    }
    expect(exchange, auth::OK).await.map(|_| false)
}

fn offers_scram(mechanisms: &[u8]) -> bool {
    mechanisms.split(|byte| *byte == 0).any(|name| name == auth::SCRAM)
}

async fn scram(exchange: &mut Exchange<'_>, login: &Login, knowledge: ClientSecret<'_>) -> Result<(), DialError> {
    let failure = |error| match error {
        ScramError::WrongPassword => DialError::Refused(Notice::wrong_password(&login.startup.user)),
        ScramError::Malformed(_) => DialError::unreachable(error),
    };
    let (attempt, first) = Attempt::new(random());
    write(&mut exchange.out, PASSWORD, &[auth::SCRAM, b"\0", &(first.len() as u32).to_be_bytes(), &first]);
    let (proof, last) = attempt.prove(knowledge, &expect(exchange, auth::SASL_CONTINUE).await?).map_err(failure)?;
    write(&mut exchange.out, PASSWORD, &[&last]);
    proof.confirm(&expect(exchange, auth::SASL_FINAL).await?).map_err(failure)
}

async fn expect(exchange: &mut Exchange<'_>, wanted: i32) -> Result<Vec<u8>, DialError> {
    match next_step(exchange).await? {
        (step, data) if step == wanted => Ok(data),
        (step, _) => Err(DialError::unreachable(format!("it sent authentication step {step} out of turn"))),
    }
}

async fn next_step(exchange: &mut Exchange<'_>) -> Result<(i32, Vec<u8>), DialError> {
    let (tag, body) = exchange.next().await?;
    let mut rest = Reader(&body);
    match (tag, rest.i32()) {
        (AUTHENTICATION, Some(step)) => Ok((step, rest.0.to_vec())),
        (ERROR, _) => Err(Notice::parse(&body).into()),
        _ => Err(DialError::unreachable(NOT_POSTGRES)),
    }
}
