//! Tables of SQL and what must be reported of it. Every row is also fed a byte at a time.

mod blocks;
mod cleanups;
mod flow;
mod kinds;
mod lexing;
mod properties;
mod references;
mod settings;
mod state;

use super::*;
pub use properties::jumble;

fn pin_on() -> PinOn {
    PinOn::new(&["auth.Set_Tenant".into(), r#"app."odd.name""#.into()])
}

fn in_pieces<'a>(pieces: impl IntoIterator<Item = &'a [u8]>, dialect: Dialect) -> Facts {
    let mut scanner = Scanner::new(dialect, &pin_on());
    pieces.into_iter().for_each(|piece| scanner.feed(piece));
    scanner.finish()
}

fn facts_in(sql: &[u8], dialect: Dialect) -> Facts {
    let facts = scan(sql, dialect, &pin_on());
    let text = sql.escape_ascii();
    assert_eq!(facts, in_pieces(sql.chunks(1), dialect), "{text}");
    facts
}

/// Whether the fast path takes this statement.
pub fn is_skimmed(sql: &[u8], index: Option<&Index>) -> bool {
    skim::skim(sql, Dialect::default(), &PinOn::default(), index).is_some()
}

fn facts(sql: &str) -> Facts {
    facts_in(sql.as_bytes(), Dialect::default())
}

/// The effects in a line: `+set`, `-reset`, `~local reset`, `$parameter`, `~$local parameter`, `!pin`, `?unseen`, and words for the rest.
pub fn summary(facts: &Facts) -> String {
    let Some(effects) = &facts.effects else {
        return String::new();
    };
    let settings = effects.settings.iter().map(|change| match change {
        SettingChange::Set(name) => format!("+{name}"),
        SettingChange::Reset(name) => format!("-{name}"),
        SettingChange::SetParameter(index) => format!("${index}"),
        SettingChange::ResetAll => "-*".into(),
    });
    let settings = settings.chain(effects.local_resets.iter().map(|name| format!("~{name}")));
    let settings = settings.chain(effects.local_parameters.iter().map(|index| format!("~${index}")));
    let pins = effects.pins.iter().map(|pin| format!("!{}", pin.name()));
    let prepared = effects.prepared.iter();
    let prepared = prepared.map(|(verb, name)| format!("{verb:?}:{}", name.escape_ascii()));
    let exclusive = effects.exclusive_databases.iter();
    let exclusive = exclusive.map(|name| format!("exclusive:{}", name.escape_ascii()));
    let flags = [
        (effects.unpins, "unpins"),
        (effects.deallocates_all, "deallocates"),
        (effects.sets_query_timeout, "query"),
        (effects.sets_idle_timeout, "idle"),
        (effects.sets_parser, "parser"),
        (effects.changes_channels, "channels"),
        (effects.reads_sequences, "sequences"),
        (effects.is_concurrent, "concurrent"),
        (effects.runs_unreadable, "unreadable"),
        (effects.keeps_globals, "globals"),
        (effects.defines_code, "defines"),
    ];
    let unseen = effects.unseen.iter().map(|name| format!("?{}", name.escape_ascii()));
    let flags = flags.iter().filter(|it| it.0).map(|it| it.1.to_string());
    let words = settings.chain(pins).chain(prepared).chain(exclusive);
    let words: Vec<_> = words.chain(flags).chain(unseen).collect();
    assert!(!words.is_empty(), "no effects must be `None`");
    words.join(" ")
}

const UNKNOWN: &str = "!unknown_setting query idle parser";

#[track_caller]
fn check(rows: &[(&str, &str)]) {
    let wrong = rows.iter().filter_map(|&(sql, expected)| {
        let got = summary(&facts(sql));
        (got != expected).then(|| format!("{sql}\n  expected {expected:?}, got {got:?}"))
    });
    let wrong: Vec<_> = wrong.collect();
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[track_caller]
fn all_give(expected: &str, statements: &[&str]) {
    let rows: Vec<_> = statements.iter().map(|&sql| (sql, expected)).collect();
    check(&rows);
}
