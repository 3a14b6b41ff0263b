//! Finding a user's SCRAM verifier, in the users file or through `auth_query`.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::sleep;

use super::shared::{Prepared, Shared};
use crate::config::Route;
use crate::net::{Mailbox, within};
use crate::postgres::auth::Credential;
use crate::postgres::auth::scram::Verifier;
use crate::postgres::cluster::Exchange;
use crate::postgres::pool::{GrantMailbox, Pool, PoolKey};
use crate::postgres::session::{CheckoutRequest, CloseReason};
use crate::postgres::signal::{Fault, Signal};
use crate::postgres::wire::frontend::{self, NO_TYPES};
use crate::postgres::wire::{Notice, SqlState, text};

/// The size of the pool that `auth_user` has for each database.
const AUTH_CONNECTIONS: usize = 2;
/// How long a client that may mean the console waits for `auth_query`.
const CONSOLE_WAIT: Duration = Duration::from_secs(3);

/// As [`find`], for a client that may mean the console, which must not depend on a server or a database. If the user's
/// verifier cannot be had soon, a mock stands in, with the error for a client that turns out to have another password.
pub(super) async fn find_soon(
    shared: &Shared,
    prepared: &Prepared,
    pool: &Arc<Pool>,
) -> (Verifier, Result<Option<Credential>, Fault>) {
    let mut availability = pool.pools.cluster.monitor.watch();
    let cached = || pool.account.verifier.lock().clone().map(|it| (it, None)).ok_or(Signal::unavailable().into());
    let outcome = tokio::select! {
        biased;
        outcome = find(shared, prepared, pool.clone()) => outcome,
        _ = availability.wait_for(|it| it.of(&pool.key.database).is_unavailable()) => cached(),
        () = sleep(CONSOLE_WAIT) => cached(),
    };
    match outcome {
        Ok((verifier, password)) => (verifier, Ok(password)),
        Err(fault) => (Verifier::mock(&pool.key.user, &shared.mock_secret), Err(fault)),
    }
}

/// The verifier of `pool`'s user, and the password if it is known. An unknown user gets a mock verifier.
pub(super) async fn find(
    shared: &Shared,
    prepared: &Prepared,
    pool: Arc<Pool>,
) -> Result<(Verifier, Option<Credential>), Fault> {
    let (user, auth) = (&*pool.key.user, &prepared.settings.auth);
    if let Some(entry) = prepared.users.as_ref().and_then(|users| users.get(user)) {
        return Ok((entry.verifier.clone(), entry.password.clone().map(Credential::Password)));
    }
    let Some(auth_user) = &auth.auth_user else {
        // Salted like the file's plain-text entries, so that a client cannot tell that the user is unknown.
        return Ok((Verifier::mock(user, b""), None));
    };
    let key = PoolKey { user: auth_user.as_bytes().into(), database: pool.key.database.clone(), is_for_auth: true };
    let route = Route { max_connections: AUTH_CONNECTIONS, ..pool.route.clone() };
    let auth_pool = pool.pools.pool(&key, route, &pool.settings, None);
    let password = auth.auth_password.as_ref().map(|password| Credential::password(password.expose().as_bytes()));
    auth_pool.configure(password.unwrap_or(Credential::None));

    let (cached, mut availability) = (pool.account.verifier.lock().clone(), pool.pools.cluster.monitor.watch());
    if let Some(verifier) = cached.clone().filter(|_| pool.availability().is_paused()) {
        return Ok((verifier, None));
    }
    // Query at every login, so that a new password works at once. Its own task finishes the query even if this login
    // stops waiting.
    let query = tokio::spawn(query(auth_pool, auth.auth_query.clone(), user.into()));
    let outcome = tokio::select! {
        Ok(outcome) = query => outcome,
        true = async { availability.wait_for(|it| it.of(&pool.key.database).is_unavailable()).await.is_ok() }, if cached.is_some() => {
            Err(Signal::unavailable().into())
        }
        else => Err(Signal::unavailable().into()),
    };
    match (outcome, cached) {
        // Replace it even if this login fails, so that an outage does not bring an old password back.
        (Ok(Some(verifier)), Some(_)) => Ok((pool.account.verifier.lock().insert(verifier).clone(), None)),
        (Ok(Some(verifier)), _) | (Err(Fault::Transient(_)), Some(verifier)) => Ok((verifier, None)),
        (Ok(None), _) => {
            *pool.account.verifier.lock() = None;
            Ok((Verifier::mock(user, &shared.mock_secret), None))
        }
        (Err(Fault::Plain(error)), _) if error.code() != SqlState::UNKNOWN_DATABASE => {
            tracing::error!(error = error.to_string(), auth_user, "auth_query failed");
            let message = "riprap could not look up the password; its log says why";
            Err(Notice::fatal(SqlState::INVALID_AUTHORIZATION, message).into())
        }
        (Err(fault), _) => Err(fault),
    }
}

async fn query(pool: Arc<Pool>, sql: String, user: Box<[u8]>) -> Result<Option<Verifier>, Fault> {
    let grants: GrantMailbox = Mailbox::new().await;
    let since = Instant::now();
    // If the pooled connection turns out to be dead, try once more on a new one.
    for opened_after in [None, Some(since)] {
        let checkout = CheckoutRequest { since, opened_after, client: 0, settings: 0 };
        let mut lease = match pool.acquire(checkout, &grants, Instant::now()) {
            Some(lease) => lease,
            None => grants.next().await.map_err(|fault| *fault)?,
        };
        let mut exchange = Exchange::new(&mut lease.socket.stream);
        frontend::parse(&mut exchange.out, b"", sql.as_bytes(), NO_TYPES);
        frontend::bind(&mut exchange.out, b"", b"", &frontend::one_parameter(&user), 0);
        frontend::execute(&mut exchange.out, b"");
        exchange.out.push(frontend::SYNC);
        let rows = match within(pool.route.connect_timeout.get(), exchange.answer()).await {
            Some(Ok(rows)) if exchange.end().is_ok() => rows,
            Some(_) => {
                lease.socket.close(CloseReason::Lost(None));
                continue;
            }
            None => {
                lease.socket.close(CloseReason::Silent);
                break;
            }
        };
        pool.release(lease, Instant::now());
        let Some(Some(secret)) = rows?.into_iter().next().and_then(|mut row| row.pop()) else { return Ok(None) };
        let verifier = Verifier::parse(&secret);
        if verifier.is_none() {
            let user = &*text(&user);
            tracing::warn!(user, "this user's password is not stored as a SCRAM verifier; set it again");
        }
        return Ok(verifier);
    }
    Err(Signal::unavailable().into())
}
