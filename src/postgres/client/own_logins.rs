//! Logins with a password from the settings: for a route's `server_user`, and to warm a pool that has had no client.

use std::convert::Infallible;
use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::sleep;

use super::shared::{Prepared, Shared};
use crate::config::RouteRule;
use crate::postgres::auth::Credential;
use crate::postgres::pool::{LoginCheck, Pool, PoolKey};
use crate::postgres::session::Settings;
use crate::postgres::signal::Fault;
use crate::postgres::wire::startup::Startup;

const RETRY: Duration = Duration::from_secs(1);

/// What the settings give riprap to log in to the server with, for `pool`.
pub(super) fn credential(prepared: &Prepared, pool: &Pool) -> Credential {
    match &pool.route.server_password {
        Some(password) => Credential::from_secret(password.expose().as_bytes()),
        None => prepared.users.credential(pool.destination.user()),
    }
}

/// After a reload, gives each pool with a `server_user` its password, since its connected clients have none to give.
pub fn renew(shared: &Shared, prepared: &Prepared) {
    shared.clusters.pools().iter().for_each(|pool| renew_pool(prepared, pool));
}

pub(super) fn renew_pool(prepared: &Prepared, pool: &Pool) {
    if pool.route.server_user.is_some() {
        pool.renew(credential(prepared, pool));
    }
}

/// Logs in once to each pool that a route names and wants warm, and again after each reload.
pub async fn warm_named_pools(shared: &Shared) -> Infallible {
    let mut control = shared.watch();
    loop {
        let prepared = control.borrow_and_update().prepared.clone();
        let log_in = async {
            let keys = prepared.settings.routes.iter().filter_map(named_pool);
            join_all(keys.map(|key| log_in(shared.clusters.pool(&key), &prepared))).await;
            pending().await
        };
        tokio::select! {
            never = log_in => return never,
            () = async { drop(control.wait_for(|it| !Arc::ptr_eq(&it.prepared, &prepared)).await) } => {}
        }
    }
}

fn named_pool(rule: &RouteRule) -> Option<PoolKey> {
    let (user, database) = (rule.user.exact()?.as_bytes().into(), rule.database.exact()?.as_bytes().into());
    (rule.route.min_connections > 0).then_some(PoolKey { user, database, is_for_auth: false })
}

/// A server that asks for a password that riprap lacks leaves the pool cold until a client gives it.
async fn log_in(pool: Arc<Pool>, prepared: &Prepared) {
    let startup = Startup { user: pool.key.user.clone(), database: pool.key.database.clone(), ..Startup::default() };
    let (settings, credential) = (Settings::default(), credential(prepared, &pool));
    while pool.route.min_connections > 0 && !pool.has_login() {
        match LoginCheck::new(pool.clone(), &startup, &settings, &credential).run().await {
            Ok(_) => return,
            Err(Fault::Transient(_)) => sleep(RETRY).await,
            Err(Fault::Plain(error)) => return pool.warn(&format!("cannot log in to keep the pool warm: {error}")),
        }
    }
}
