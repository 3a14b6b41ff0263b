//! The console's statements, and their parser.

use std::time::Duration;

use pgwire::error::{PgWireError, PgWireResult};

use super::error::{error, error_with_hint};
use super::lexer::{self, Token};
use super::parameters;
use super::show::Show;
use super::table::{Column, Kind};
use crate::admin::{DEFAULT_PAUSE, database_name, pause_span};
use crate::postgres::wire::SqlState;

const SEE_HELP: &str = "This is riprap's console. SHOW HELP lists its commands.";
/// PgBouncer's, which a script must not take for a typing mistake.
const UNSUPPORTED: [&str; 6] = ["disable", "enable", "kill", "shutdown", "suspend", "wait_close"];

#[derive(Clone, Debug, PartialEq)]
pub enum Command {
    Show(Show),
    /// One value that never changes, with which a driver checks or resets its connection.
    Constant {
        tag: &'static str,
        column: Column,
        value: &'static str,
    },
    Admin(AdminCommand),
    /// The console has no transactions, but drivers begin and end them unasked.
    Begin,
    End(&'static str),
    /// It has no effect, and gets this tag.
    Ignored(&'static str),
}

/// `None` stands for all databases.
#[derive(Clone, Debug, PartialEq)]
pub enum AdminCommand {
    Pause(Option<String>, Duration),
    Resume(Option<String>),
    Reconnect(Option<String>),
    Reload,
    KillClient(u64),
}

impl AdminCommand {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Pause(..) => "PAUSE",
            Self::Resume(_) => "RESUME",
            Self::Reconnect(_) => "RECONNECT",
            Self::Reload => "RELOAD",
            Self::KillClient(_) => "KILL_CLIENT",
        }
    }
}

impl Command {
    /// Fails if any statement is invalid, so that none of them runs.
    pub fn parse_all(query: &str) -> PgWireResult<Vec<Self>> {
        let statements = lexer::statements(query).map_err(|why| error(SqlState::SYNTAX_ERROR, why))?;
        statements.iter().map(|tokens| Self::parse(tokens)).collect()
    }

    /// Empty if it gives no rows.
    pub fn columns(&self) -> Vec<Column> {
        match self {
            Self::Show(show) => show.columns(),
            Self::Constant { column, .. } => vec![*column],
            _ => Vec::new(),
        }
    }

    pub fn is_pause(&self) -> bool {
        matches!(self, Self::Admin(AdminCommand::Pause(..)))
    }

    fn parse(tokens: &[Token<'_>]) -> PgWireResult<Self> {
        let [Token::Word(verb), rest @ ..] = tokens else { return Err(invalid(tokens)) };
        let constant = |name, kind, value| Self::Constant { tag: "SELECT", column: (name, kind), value };
        Ok(match (verb.to_ascii_lowercase().as_str(), rest) {
            ("help", []) => Self::Show(Show::Help),
            ("show", [name]) => Self::show(name.text()).ok_or_else(|| invalid(tokens))?,
            ("show", [first, _, _]) if first.is("transaction") => {
                Self::show("transaction_isolation").ok_or_else(|| invalid(tokens))?
            }
            ("pause", [name @ .., keyword, span]) if keyword.is("for") => {
                let span =
                    pause_span(span.text()).map_err(|fix| error(SqlState::SYNTAX_ERROR, format!("FOR: {fix}")))?;
                Self::Admin(AdminCommand::Pause(database(name)?, span))
            }
            ("pause", name) => Self::Admin(AdminCommand::Pause(database(name)?, DEFAULT_PAUSE)),
            ("resume", name) => Self::Admin(AdminCommand::Resume(database(name)?)),
            ("reconnect", name) => Self::Admin(AdminCommand::Reconnect(database(name)?)),
            ("reload", []) => Self::Admin(AdminCommand::Reload),
            ("kill_client", id) => Self::Admin(AdminCommand::KillClient(client_id(id)?)),
            ("begin" | "start", _) => Self::Begin,
            ("commit" | "end", _) => Self::End("COMMIT"),
            ("rollback" | "abort", _) => Self::End("ROLLBACK"),
            ("set", [scope, name, ..]) if scope.is("session") || scope.is("local") => set(name.text())?,
            ("set", [name, _, ..]) => set(name.text())?,
            ("reset", [_, ..]) => Self::Ignored("RESET"),
            ("discard", [_]) => Self::Ignored("DISCARD ALL"),
            ("deallocate", [_, ..]) => Self::Ignored("DEALLOCATE"),
            ("close", [all]) if all.is("all") => Self::Ignored("CLOSE CURSOR ALL"),
            ("unlisten", [_]) => Self::Ignored("UNLISTEN"),
            ("select", [one]) if one.is("1") => constant("?column?", Kind::Int, "1"),
            ("select", [call]) if call.is("pg_advisory_unlock_all()") => {
                constant("pg_advisory_unlock_all", Kind::Text, "")
            }
            (verb, _) if UNSUPPORTED.contains(&verb) => {
                let message = format!("riprap does not have PgBouncer's {} command", verb.to_ascii_uppercase());
                return Err(error_with_hint(SqlState::FEATURE_NOT_SUPPORTED, message, SEE_HELP));
            }
            _ => return Err(invalid(tokens)),
        })
    }

    fn show(name: &str) -> Option<Self> {
        let constant = |(name, value)| Self::Constant { tag: "SHOW", column: (name, Kind::Text), value };
        Show::named(name).map(Self::Show).or_else(|| parameters::find(name).map(constant))
    }
}

fn database(tokens: &[Token<'_>]) -> PgWireResult<Option<String>> {
    let name = match tokens {
        [] => return Ok(None),
        [Token::Word(word)] if word.starts_with('$') => Err("the console takes no parameters; write the name itself"),
        [name] => database_name(name.text()),
        _ => Err("write one database's name, in double quotes if it has spaces"),
    };
    name.map(Some).map_err(|fix| error(SqlState::SYNTAX_ERROR, fix))
}

fn client_id(tokens: &[Token<'_>]) -> PgWireResult<u64> {
    let id = if let [id] = tokens { id.text().parse().ok() } else { None };
    id.ok_or_else(|| error(SqlState::SYNTAX_ERROR, "write KILL_CLIENT and a number from the column id of SHOW CLIENTS"))
}

fn set(name: &str) -> PgWireResult<Command> {
    parameters::may_be_set(name).then_some(Command::Ignored("SET")).ok_or_else(|| {
        let hint = "Change riprap's settings file, and then run RELOAD.";
        error_with_hint(SqlState::FEATURE_NOT_SUPPORTED, format!("the console cannot set {name:?}"), hint)
    })
}

fn invalid(tokens: &[Token<'_>]) -> PgWireError {
    let start: String = Vec::from_iter(tokens.iter().map(Token::text)).join(" ").chars().take(60).collect();
    error_with_hint(SqlState::SYNTAX_ERROR, format!("invalid command {start:?}"), SEE_HELP)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn case_comments_quotes_and_semicolons_are_read_as_in_sql() {
        let query =
            "\u{feff};sHoW/* a /* ; */ */Pools--;\r\n; pause \"a \"\";b\" FOR '5m';; RESUME My-é.1;set DateStyle=iso";
        let paused = AdminCommand::Pause(Some("a \";b".into()), Duration::from_secs(300));
        let resumed = AdminCommand::Resume(Some("My-é.1".into()));
        assert_eq!(
            Command::parse_all(query).unwrap(),
            [Command::Show(Show::Pools), Command::Admin(paused), Command::Admin(resumed), Command::Ignored("SET")]
        );
        assert_eq!(Command::parse_all(" -- ping").unwrap(), []);
    }

    #[test]
    fn a_doubtful_command_is_refused_rather_than_applied_to_everything() {
        let queries = ["PAUSE \"\"", "PAUSE a b", "PAUSE \"a", "PAUSE /* a", "PAUSE $1", "PAUSE FOR ever", "RELOAD a"];
        for query in queries.into_iter().chain(["KILL_CLIENT", "KILL_CLIENT 1x", "KILL_CLIENT -1", "PAUSE; SHOW"]) {
            assert_eq!(Command::parse_all(query).unwrap_err().code(), "42601", "{query}");
        }
    }
}
