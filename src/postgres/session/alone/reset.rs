//! The statements with which a driver's own pool cleans a session. A client without a connection
//! has all its state here, and an error would reach its user just after a commit that succeeded.

use crate::postgres::session::client::{Block, Client};
use crate::postgres::sql::{Facts, SettingChange};
use crate::postgres::wire::backend::{DATA_ROW, ROW_DESCRIPTION, command_complete};
use crate::postgres::wire::frontend::Message;
use crate::postgres::wire::write;

const ASYNCPG: &[u8] = b"SELECT pg_advisory_unlock_all();\nCLOSE ALL;\nUNLISTEN *;\nRESET ALL;";
/// One column of no table, of type `void` (2278), 4 bytes wide, with no modifier, in text.
const VOID_COLUMN: &[u8] = b"\0\x01pg_advisory_unlock_all\0\0\0\0\0\0\0\0\0\x08\xe6\0\x04\xff\xff\xff\xff\0\0";
const VOID_ROW: &[u8] = b"\0\x01\0\0\0\0";

/// Answers a Query if it is such a reset, and says whether it did.
#[inline]
pub(super) fn answer(client: &mut Client, sql: &[u8], facts: &Facts, no_server: bool) -> bool {
    let Some(effects) = &facts.effects else {
        return false;
    };
    let discards = facts.statements == 1 && effects.deallocates_all && effects.settings == [SettingChange::ResetAll];
    let is_ours = (discards || sql == ASYNCPG)
        && matches!(client.block, Block::None)
        && (no_server || client.settings.is_reset_foreseeable(&client.startup));
    if !is_ours {
        return false;
    }
    if discards {
        client.statements.deallocate_all();
        // No connection now counts as having its values of `lastval()`.
        client.visits += 1;
        command_complete(&mut client.out, "DISCARD ALL");
    } else {
        write(&mut client.out, ROW_DESCRIPTION, &[VOID_COLUMN]);
        write(&mut client.out, DATA_ROW, &[VOID_ROW]);
        for tag in ["SELECT 1", "CLOSE CURSOR ALL", "UNLISTEN", "RESET"] {
            command_complete(&mut client.out, tag);
        }
    }
    if client.settings != client.startup {
        let after = client.settings.reset(&client.startup, discards);
        let changes = |name: &[u8]| client.settings.differs_in(&after, name);
        let reported = client.told.taking(&client.greeting, changes);
        client.told.catch_up(&reported, &mut client.out);
        client.settings = after;
    }
    true
}

/// Whether it is the query that asyncpg sends, and waits for, before it reports a commit.
pub fn is_reset(message: Message<'_>) -> bool {
    message == Message::Query { sql: ASYNCPG }
}
