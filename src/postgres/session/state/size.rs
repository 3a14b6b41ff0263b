//! Estimates of the memory behind a session's state, which include the allocator's overhead.

use crate::postgres::sql::{Effects, Facts};

/// What an allocation costs beyond its bytes, with the pointer to it.
pub const ALLOCATION: usize = 32;
/// What an identifier costs in a list or a map, if it is as long as the server allows.
pub const NAME: usize = 128;

/// Facts are often shared between a statement and its portals, and then count for each.
#[inline]
pub fn facts_size(facts: &Facts) -> usize {
    facts.effects.as_deref().map_or(0, effects_size)
}

fn effects_size(effects: &Effects) -> usize {
    let Effects { settings, local_resets, prepared, exclusive_databases, unseen, cleanups, .. } = effects;
    let names = settings.len() + local_resets.len() + prepared.len() + exclusive_databases.len() + unseen.len();
    size_of::<Effects>() + names * NAME + size_of_val(&**cleanups)
}
