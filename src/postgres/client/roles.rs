//! Finding which of the roles that the HBA rules name a user is a member of.

use std::sync::Arc;

use super::auth_user::AuthUser;
use super::shared::Prepared;
use crate::postgres::auth::hba::{Hba, Roles};
use crate::postgres::pool::Pool;
use crate::postgres::signal::Fault;
use crate::postgres::wire::{Notice, SqlState};

/// Names travel in hex, with commas between. The first is the user's. As in `pg_hba.conf`, a superuser is a member only
/// of the roles granted to it. Every name is qualified, since a database's owner can set its `search_path`.
const QUERY: &str = "WITH RECURSIVE names AS (\
        SELECT oid, pg_catalog.encode(pg_catalog.namesend(rolname), 'hex') AS name FROM pg_catalog.pg_roles\
    ), held AS (\
        SELECT oid FROM names WHERE name OPERATOR(pg_catalog.=) pg_catalog.split_part($1, ',', 1) \
        UNION SELECT roleid FROM pg_catalog.pg_auth_members JOIN held ON member OPERATOR(pg_catalog.=) held.oid\
    ) SELECT pg_catalog.string_agg(name, ',') FROM names JOIN held ON names.oid OPERATOR(pg_catalog.=) held.oid \
    WHERE name OPERATOR(pg_catalog.=) ANY (pg_catalog.string_to_array($1, ','))";

/// Where to ask if the client has no database, or `auth_user` cannot ask in it. Roles are the same in all.
const OTHER_DATABASE: &str = "postgres";

/// Asks the server at every login. During an outage, the last answer to the same question stands.
pub(super) async fn find(prepared: &Prepared, hba: &Hba, pool: Arc<Pool>, has_database: bool) -> Result<Roles, Fault> {
    let names = [&*pool.key.user, &*pool.key.database].into_iter().chain(hba.roles());
    let question = names.map(hex::encode).collect::<Vec<_>>().join(",");
    let cached = pool.account.last_roles(&question);
    let failed = || {
        let message = "riprap could not look up the user's roles for its HBA rules; its log says why";
        Fault::from(Notice::fatal(SqlState::INVALID_AUTHORIZATION, message))
    };
    let first = pool.route.auth_database.as_deref().or(prepared.settings.auth.auth_database.as_deref());
    let first = first.or((!has_database).then_some(OTHER_DATABASE));
    let mut databases = [first, Some(OTHER_DATABASE)].into_iter().peekable();
    while let Some(auth_user) = databases.next().and_then(|database| AuthUser::new(prepared, &pool, database)) {
        match auth_user.ask(QUERY, question.as_bytes(), cached.is_some()).await {
            Ok(answer) => {
                let answer = answer.flatten().unwrap_or_default();
                let names = answer.split(|&byte| byte == b',').filter(|name| !name.is_empty());
                let roles = Roles::new(names.filter_map(|name| hex::decode(name).ok()).map(Box::from).collect());
                pool.account.set_last_roles(question, roles.clone());
                return Ok(roles);
            }
            Err(fault @ Fault::Transient(_)) => return cached.ok_or(fault),
            Err(Fault::Plain(_)) if databases.peek().is_some() => {}
            Err(Fault::Plain(error)) => tracing::error!(error = error.to_string(), "looking up a user's roles failed"),
        }
    }
    Err(failed())
}
