//! Saying yes to a Parse that has waited for a server, where the answer is known.

use std::sync::Arc;

use crate::config::Mode;
use crate::net::Buffer;
use crate::postgres::session::client::Client;
use crate::postgres::session::state::Statement;
use crate::postgres::wire::frontend::{self, Message};
use crate::postgres::wire::{backend, write};

/// The Parse at the front of `inbox`, if it may be answered now and reach a server when its
/// statement is first used: it asks for nothing but a yes, which the server has lately given to
/// the same text. A program that prepares synchronously for many connections on one thread, as
/// pgbench does, would otherwise wait for connections that only it can release.
pub(in crate::postgres::session) fn deferrable<'a>(client: &Client, inbox: &'a [u8]) -> Option<(Message<'a>, usize)> {
    let (message @ Message::Parse { name: name @ [_, ..], sql, types }, frame) = Message::first(inbox).ok()?? else {
        return None;
    };
    let is_lone = inbox.get(frame.raw.len()..) == Some(frontend::SYNC) && client.mode == Mode::Auto;
    let is_free = client.statements.admit(name, client.statements.get(name).is_some()).is_ok();
    (is_lone && is_free && client.terms.parsed.contains((sql, types, client.settings.fingerprint())))
        .then_some((message, frame.raw.len()))
}

/// Answers the [`deferrable`] Parse at the front of `inbox`.
pub(in crate::postgres::session) fn defer(client: &mut Client, inbox: &mut Buffer) {
    let Some((Message::Parse { name, sql, types }, length)) = deferrable(client, inbox) else {
        return;
    };
    let statement = Statement::new(name, Some(sql), types, client.read(sql), false);
    client.statements.set(name, Some(Arc::new(statement)));
    client.forget_scan();
    write(&mut client.out, backend::PARSE_COMPLETE, &[]);
    inbox.consume(length);
}
