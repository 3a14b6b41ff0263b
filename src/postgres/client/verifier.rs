//! Finding what to check a user's password against, in the users file or through `auth_query`.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::auth_user::AuthUser;
use super::shared::{Prepared, Shared};
use crate::postgres::auth::PasswordHash;
use crate::postgres::auth::scram::Verifier;
use crate::postgres::pool::Pool;
use crate::postgres::signal::{Fault, Signal};
use crate::postgres::wire::{Notice, SqlState};

/// How long a client that may mean the console waits for `auth_query`.
const CONSOLE_WAIT: Duration = Duration::from_secs(3);

/// As [`find`], for a client that may mean the console, which must not depend on a server or a database. If the user's
/// hash cannot be had soon, this gives a mock verifier, and the error for a client that turns out not to have the token.
pub(super) async fn find_soon(
    shared: &Shared,
    prepared: &Prepared,
    pool: &Arc<Pool>,
) -> (PasswordHash, Result<(), Fault>) {
    let mut availability = pool.pools.cluster.monitor.watch();
    let cached = || pool.account.last_hash().ok_or(Signal::unavailable().into());
    let outcome = tokio::select! {
        biased;
        outcome = find(shared, prepared, pool.clone()) => outcome,
        _ = availability.wait_for(|it| it.of(&pool.key.database).is_unavailable()) => cached(),
        () = sleep(CONSOLE_WAIT) => cached(),
    };
    match outcome {
        Ok(hash) => (hash, Ok(())),
        Err(fault) => (PasswordHash::Scram(Verifier::mock(&pool.key.user, &shared.mock_secret)), Err(fault)),
    }
}

/// The hash of the password of `pool`'s user. A user who is unknown, or has no password, gets a mock verifier.
pub(super) async fn find(shared: &Shared, prepared: &Prepared, pool: Arc<Pool>) -> Result<PasswordHash, Fault> {
    match look_up(shared, prepared, pool).await? {
        Found::User(hash) | Found::Nobody(hash) => Ok(hash),
    }
}

/// Whether the users file or `auth_query` knows `pool`'s user, with or without a password.
pub(super) async fn is_known(shared: &Shared, prepared: &Prepared, pool: Arc<Pool>) -> Result<bool, Fault> {
    if prepared.users.hash(&pool.key.user).is_some() {
        return Ok(true);
    }
    let Found::User(hash) = look_up(shared, prepared, pool.clone()).await? else { return Ok(false) };
    pool.account.set_last_hash(Some(hash));
    Ok(true)
}

enum Found {
    User(PasswordHash),
    /// With a mock.
    Nobody(PasswordHash),
}

async fn look_up(shared: &Shared, prepared: &Prepared, pool: Arc<Pool>) -> Result<Found, Fault> {
    let (user, auth) = (&*pool.key.user, &prepared.settings.auth);
    // Without a secret it is salted like the file's plain-text entries, so that a client cannot tell it from them.
    let mock = |secret: &[u8]| PasswordHash::Scram(Verifier::mock(user, secret));
    // The server may have a SCRAM verifier by now, so an MD5 line comes second to `auth_query`.
    let listed = match prepared.users.hash(user) {
        Some(Some(hash @ PasswordHash::Scram(_))) => return Ok(Found::User(hash.clone())),
        Some(None) => return Ok(Found::User(mock(b""))),
        listed => listed.flatten().cloned(),
    };
    let database = pool.route.auth_database.as_ref().or(auth.auth_database.as_ref());
    let query = pool.route.auth_query.as_ref().unwrap_or(&auth.auth_query);
    let Some(auth_user) = AuthUser::new(prepared, &pool, database.map(String::as_str)) else {
        return Ok(listed.map_or_else(|| Found::Nobody(mock(b"")), Found::User));
    };
    // Query at every login, so that a new password works at once.
    let cached = pool.account.last_hash();
    match (auth_user.ask(query, user, cached.is_some()).await, cached) {
        (Ok(row), cached) => {
            let parse = |secret: Option<Vec<u8>>| PasswordHash::parse(&secret?);
            let found = row.map(|secret| parse(secret).or(listed.clone()).unwrap_or_else(|| mock(&shared.mock_secret)));
            // Replace it even if this login fails, so that an outage does not bring an old password back.
            if cached.is_some() {
                pool.account.set_last_hash(found.clone());
            }
            Ok(found.or(listed).map_or_else(|| Found::Nobody(mock(&shared.mock_secret)), Found::User))
        }
        (Err(Fault::Transient(_)), Some(cached)) => Ok(Found::User(cached)),
        (Err(Fault::Plain(error)), _) if error.code() != SqlState::UNKNOWN_DATABASE => {
            let auth_user = pool.route.auth_user.as_ref().or(auth.auth_user.as_ref());
            tracing::error!(error = error.to_string(), auth_user, "auth_query failed");
            let message = "riprap could not look up the password; its log says why";
            listed.map(Found::User).ok_or_else(|| Notice::fatal(SqlState::INVALID_AUTHORIZATION, message).into())
        }
        (Err(fault), _) => Err(fault),
    }
}
