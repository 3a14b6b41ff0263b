//! Bounds what pgwire keeps for a client of the extended protocol, since pgwire itself does not.

use hashlink::LruCache;
use pgwire::api::store::PortalStore;
use pgwire::error::PgWireResult;
use pgwire::messages::PgWireFrontendMessage as Message;

use super::error::error;
use crate::postgres::wire::SqlState;

/// More than any driver caches by default. Beyond these, the one that was used longest ago is dropped.
const MAX_STATEMENTS: usize = 1024;
const MAX_PORTALS: usize = 16;
const MAX_NAME: usize = 256;
/// pgwire allocates room for as many rows as an Execute asks for. One that asks for more gets all rows.
const MAX_ROWS: i32 = 100_000;

/// The names of the statements and of the portals.
pub struct Prepared {
    statements: LruCache<String, ()>,
    portals: LruCache<String, ()>,
}

impl Prepared {
    pub fn new() -> Self {
        Self { statements: LruCache::new_unbounded(), portals: LruCache::new_unbounded() }
    }

    /// Makes room in `store` for what `message` will add.
    pub fn admit(&mut self, message: &mut Message, store: &impl PortalStore) -> PgWireResult<()> {
        match message {
            Message::Parse(parse) => {
                parse.type_oids.clear();
                if let Some(oldest) = note_use(&mut self.statements, parse.name.as_deref(), MAX_STATEMENTS)? {
                    store.rm_statement(&oldest);
                }
            }
            Message::Bind(bind) if !bind.parameters.is_empty() => {
                return Err(error(SqlState::PROTOCOL_VIOLATION, "the console's statements take no parameters"));
            }
            Message::Bind(bind) => {
                bind.statement_name.iter().for_each(|name| _ = self.statements.get(name));
                if let Some(oldest) = note_use(&mut self.portals, bind.portal_name.as_deref(), MAX_PORTALS)? {
                    store.rm_portal(&oldest);
                }
            }
            Message::Close(close) => {
                let names = if close.target_type == b'S' { &mut self.statements } else { &mut self.portals };
                close.name.iter().for_each(|name| _ = names.remove(name));
            }
            Message::Execute(execute) if !(0..=MAX_ROWS).contains(&execute.max_rows) => execute.max_rows = 0,
            _ => {}
        }
        Ok(())
    }
}

/// Gives the name that must make room, if any.
fn note_use(names: &mut LruCache<String, ()>, name: Option<&str>, limit: usize) -> PgWireResult<Option<String>> {
    let Some(name) = name else { return Ok(None) };
    if name.len() > MAX_NAME {
        return Err(error(SqlState::LIMIT_EXCEEDED, format!("the console takes names of at most {MAX_NAME} bytes")));
    }
    names.insert(name.into(), ());
    Ok((names.len() > limit).then(|| names.remove_lru()).flatten().map(|(name, ())| name))
}
