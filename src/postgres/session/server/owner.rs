//! Keeps a backend for the one client that its process id stands for.

use std::sync::{Arc, Weak};

use crate::postgres::session::client::Client;

/// A backend never loses its owner, since whoever has learnt the id may signal it at any time. It is closed instead.
#[derive(Default)]
pub struct Owner(Option<(u64, Weak<()>)>);

impl Owner {
    pub fn of(client: &mut Client) -> Self {
        Self(Some((client.state.login.id, Arc::downgrade(client.process_ids.presence()))))
    }

    #[inline]
    pub fn client(&self) -> Option<u64> {
        self.0.as_ref().map(|(client, _)| *client)
    }

    #[inline]
    pub fn excludes(&self, client: u64) -> bool {
        self.client().is_some_and(|owner| owner != client)
    }

    /// Whether its client has left.
    #[inline]
    pub fn is_abandoned(&self) -> bool {
        self.0.as_ref().is_some_and(|(_, presence)| presence.strong_count() == 0)
    }
}
