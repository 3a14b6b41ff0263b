//! A small SQL lexer. It reports what a statement may do to the session; riprap later asks the server what it did.
//!
//! The [`tokenizer`] turns bytes into tokens, the [`scanner`] splits the tokens into statements, and a small state
//! machine parses each kind of [`statement`] just far enough. Nothing backtracks, so SQL of any size can be streamed.

mod behaviour;
mod block;
mod calls;
mod channels;
mod cleanup;
mod code;
mod command;
mod context;
mod copy;
mod database;
mod definition;
mod dialect;
mod dotted;
mod dynamic;
mod escape;
mod facts;
mod findings;
mod flow;
mod hints;
mod index;
mod keywords;
mod kind;
mod language;
mod login_triggers;
mod lookup;
mod name;
mod nested;
mod next;
mod outline;
mod pin_on;
mod process_ids;
mod query;
mod quoting;
mod redact;
mod references;
mod scanner;
mod set_config;
mod setting;
mod skim;
mod slot;
mod split;
mod statement;
#[cfg(test)]
pub mod tests;
mod text;
mod token;
mod tokenizer;
mod transaction;
mod uses;

pub use behaviour::{Behaviour, Via};
pub use calls::WATCHED_FUNCTIONS;
pub use channels::{ChannelCommand, channel_commands};
pub use cleanup::Cleanup;
pub use code::Code;
pub use dialect::{Dialect, Encoding};
pub use dotted::{dotted_names, mentions};
pub use facts::*;
pub use flow::{Flow, Path};
pub use index::Index;
pub use kind::{Begin, Isolation, Kind};
pub use login_triggers::LoginTriggers;
pub use name::{Name, Use};
pub use outline::outline;
pub use pin_on::PinOn;
pub use process_ids::{Interrupt, Pid, SignalCall, integer, reveals_backend_pid, signal_calls};
pub use redact::redact;
pub use references::References;
pub use scanner::{Scanner, facts_of, scan, scan_with};
pub use split::split;
pub use text::{compact, identifier, is_among};
pub use token::Token;
pub use tokenizer::{Ending, Tokenizer};
