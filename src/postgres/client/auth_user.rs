//! Asking the server about a user who has not logged in yet, on the connections of `auth_user`.

use std::sync::Arc;
use std::time::Instant;

use super::shared::Prepared;
use crate::config::Route;
use crate::net::{Mailbox, within};
use crate::postgres::auth::Credential;
use crate::postgres::cluster::Exchange;
use crate::postgres::pool::{GrantMailbox, Pool, PoolKey};
use crate::postgres::session::{CheckoutRequest, CloseReason};
use crate::postgres::signal::{Fault, Signal};
use crate::postgres::wire::frontend::{self, NO_TYPES};

/// The size of the pool that `auth_user` has for each database.
const AUTH_CONNECTIONS: usize = 2;

pub(super) struct AuthUser(Arc<Pool>);

/// The last column of the first row, unless it is null. There is none if that row begins with a null.
pub(super) type Value = Option<Option<Vec<u8>>>;

impl AuthUser {
    /// On the servers of the `client` pool, in `database` or else in the client's. `None` if no `auth_user` is set.
    pub fn new(prepared: &Prepared, client: &Pool, database: Option<&str>) -> Option<Self> {
        let auth = &prepared.settings.auth;
        let name = client.route.auth_user.as_ref().or(auth.auth_user.as_ref())?;
        let route = Route {
            server_database: client.route.server_database.clone().filter(|_| database.is_none()),
            server_user: None,
            max_connections: AUTH_CONNECTIONS,
            min_connections: 0,
            ..client.route.clone()
        };
        let user = name.as_bytes();
        let database = database.map_or(&*client.key.database, str::as_bytes);
        let key = PoolKey { user: user.into(), database: database.into(), is_for_auth: true };
        let pool = client.pools.pool(&key, route, &client.settings, None);
        let password = auth.auth_password.as_ref().filter(|_| auth.auth_user.as_ref() == Some(name));
        let password = password.map(|password| Credential::password(password.expose().as_bytes()));
        pool.configure(password.unwrap_or_else(|| prepared.users.credential(user)));
        Some(Self(pool))
    }

    /// A caller that `has_fallback` gets a transient fault at once during an outage or a pause, instead of waiting.
    pub async fn ask(self, sql: &str, parameter: &[u8], has_fallback: bool) -> Result<Value, Fault> {
        let (pool, mut availability) = (&self.0, self.0.pools.cluster.monitor.watch());
        if has_fallback && pool.availability().is_paused() {
            return Err(Signal::unavailable().into());
        }
        // Its own task finishes the query even if this login stops waiting.
        let query = tokio::spawn(query(pool.clone(), sql.to_owned(), parameter.into()));
        let outage = async { availability.wait_for(|it| it.of(&pool.key.database).is_unavailable()).await.is_ok() };
        tokio::select! {
            Ok(outcome) = query => outcome,
            true = outage, if has_fallback => Err(Signal::unavailable().into()),
            else => Err(Signal::unavailable().into()),
        }
    }
}

async fn query(pool: Arc<Pool>, sql: String, parameter: Box<[u8]>) -> Result<Value, Fault> {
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
        frontend::bind(&mut exchange.out, b"", b"", &frontend::one_parameter(&parameter), 0);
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
        // A function with OUT parameters, as in PgBouncer's manual, gives a row of nulls for a user whom it does not know.
        let row = rows?.into_iter().next().filter(|row| !matches!(row.as_slice(), [None, ..]));
        return Ok(row.and_then(|mut row| row.pop()));
    }
    Err(Signal::unavailable().into())
}
