//! The SQL that takes the place of a call with an id from a login.
//!
//! It still calls the function that the client named, so the server checks the right to execute it and its arguments,
//! and names the result column. It has its effect only if the server evaluates it.

use std::ops::Range;

use crate::postgres::session::state::literal;
use crate::postgres::sql::{Interrupt, SignalCall};
use crate::postgres::wire::{Notice, SqlState};

const IS: &str = "OPERATOR(pg_catalog.=)";
/// Postgres's rule for the roles `caller` and `target`, from its `pg_signal_backend`.
const RULE: &str = "(caller.rolsuper OR NOT target.rolsuper AND (pg_catalog.pg_has_role(caller.oid, target.oid, 'USAGE') \
    OR pg_catalog.pg_has_role(caller.oid, 'pg_signal_backend'::pg_catalog.name, 'USAGE')))";
/// SQL has no way to raise an error but to read a setting that cannot exist.
const MAY_NOT_CANCEL: &str = "riprap: permission denied to cancel query";
const MAY_NOT_TERMINATE: &str = "riprap: permission denied to terminate process";

#[derive(Clone)]
pub struct Plan {
    /// The user that the target logged in as.
    pub user: Box<[u8]>,
    pub backend: Option<i32>,
    /// No process has this id, so signalling it raises a warning that tells riprap of the call.
    pub marker: i32,
}

pub struct Rewritten {
    pub sql: Vec<u8>,
    /// Where the text has grown and by how much, in characters of the new text.
    pub insertions: Vec<(usize, usize)>,
    /// A query that must run first. It gives a row if the caller can have the right to signal its targets.
    pub confirmation: Option<String>,
}

pub fn rewrite(
    sql: &[u8],
    calls: &[(SignalCall, Plan)],
    is_utf8: bool,
    confirmation: Option<String>,
) -> Option<Rewritten> {
    let characters = |text: &[u8]| text.iter().filter(|byte| !(is_utf8 && (0x80..0xC0).contains(*byte))).count();
    let (mut new, mut insertions, mut copied) = (Vec::new(), Vec::new(), 0);
    for (call, plan) in calls {
        new.extend(sql.get(copied..call.span.start)?);
        let (old, replacement) = (sql.get(call.span.clone())?, replacement(sql, call, plan)?);
        insertions.push((characters(&new), characters(&replacement).saturating_sub(characters(old))));
        new.extend(replacement);
        copied = call.span.end;
    }
    new.extend(sql.get(copied..)?);
    Some(Rewritten { sql: new, insertions, confirmation })
}

fn replacement(sql: &[u8], call: &SignalCall, plan: &Plan) -> Option<Vec<u8>> {
    let part = |range: Range<usize>| sql.get(range);
    let (head, tail) = (part(call.span.start..call.argument.start)?, part(call.argument.end..call.span.end)?);
    let with = |pid: &[u8]| [head, pid, tail].concat();
    // The argument stays, so that a parameter keeps its type.
    let marker = format!(" AS pg_catalog.int4) IS NOT NULL THEN {} END", plan.marker);
    let marker = with(&[b" CASE WHEN CAST(", part(call.argument.clone())?, marker.as_bytes()].concat());
    let signal = match plan.backend {
        // It counts as signalled if it has gone since it was located.
        Some(pid) if call.has_timeout => {
            let is_gone = format!(" OR NOT EXISTS (SELECT FROM pg_catalog.pg_stat_get_activity({pid}))");
            [&with(format!(" {pid}").as_bytes()), is_gone.as_bytes()].concat()
        }
        Some(pid) => [&with(format!(" {pid}").as_bytes()), &b" IS NOT NULL"[..]].concat(),
        None => {
            let denial = if call.interrupt == Interrupt::Cancel { MAY_NOT_CANCEL } else { MAY_NOT_TERMINATE };
            let has_right = has_right(&format!("caller.rolname {IS} CURRENT_USER"), &plan.user);
            format!("CASE WHEN {has_right} THEN true ELSE pg_catalog.current_setting('{denial}') IS NULL END").into()
        }
    };
    // Arguments are evaluated in order. The inner `set_config` lets the warning through, and the outer one undoes that.
    let parts: [&[u8]; 7] = [
        b" CAST(CASE WHEN pg_catalog.booleq(",
        &signal,
        b", pg_catalog.set_config('client_min_messages', pg_catalog.concat(\
          pg_catalog.current_setting('client_min_messages'), pg_catalog.left(pg_catalog.concat(\
          pg_catalog.set_config('client_min_messages', 'warning', true), ",
        &marker,
        b"), 0)), true) IS NOT NULL) THEN true WHEN true THEN false ELSE ",
        // This is never evaluated. It gives the column its name.
        &with(b" NULL"),
        b" END AS pg_catalog.bool)",
    ];
    Some(parts.concat())
}

/// Whether some role for which `is_caller` holds may signal the backends of `user`.
fn has_right(is_caller: &str, user: &[u8]) -> String {
    format!(
        "EXISTS (SELECT FROM pg_catalog.pg_roles caller, pg_catalog.pg_roles target \
         WHERE {is_caller} AND target.rolname {IS} {}::pg_catalog.name AND {RULE})",
        literal(user)
    )
}

/// The caller's statement may change its role before the call, so any role that it can take counts.
pub fn confirmation(caller: &[u8], targets: &[&[u8]]) -> String {
    let is_caller = format!("pg_catalog.pg_has_role({}::pg_catalog.name, caller.oid, 'MEMBER')", literal(caller));
    let rights: Vec<_> = targets.iter().map(|user| has_right(&is_caller, user)).collect();
    format!("SELECT WHERE {}", rights.join(" AND "))
}

pub fn denial(error: &Notice) -> Option<Notice> {
    let denial = [MAY_NOT_CANCEL, MAY_NOT_TERMINATE].into_iter().find(|denial| error.says(denial))?;
    let detail = "That takes the privileges of the client's user or of \"pg_signal_backend\". \
                  Only a superuser may signal a superuser's client.";
    let denial = Notice::error(SqlState::INSUFFICIENT_PRIVILEGE, denial.strip_prefix("riprap: ")?);
    (error.code() == SqlState::UNDEFINED_OBJECT).then(|| denial.with(Notice::DETAIL, detail))
}
