//! What release 0.1.0 (commit f752958) documented still works, except as CHANGELOG.md says.
//!
//! The folder `0.1.0` holds settings files of that release, and what its binary answered in these tests.
//! If a test fails, fix riprap: the files must never change.

mod commands;
mod deployment;
mod messages;
mod monitoring;
mod settings;
mod signals;

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::Value;

use crate::harness::within;

fn recorded(name: &str) -> String {
    fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/e2e/released/0.1.0").join(name)).unwrap()
}

/// The standard output of a command that must succeed.
async fn output_of(command: Command) -> String {
    let what = format!("{command:?}");
    let mut command = tokio::process::Command::from(command);
    let output = within(&what, command.stdin(Stdio::null()).kill_on_drop(true).output()).await.unwrap();
    assert!(output.status.success(), "{what}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// The paths in `old` that `new` lacks, or at which `agree` rejects the two values. Any item of a list may stand for
/// an item of the old one.
fn differences(old: &Value, new: &Value, agree: fn(&Value, &Value) -> bool) -> Vec<String> {
    match (old, new) {
        (Value::Object(old), Value::Object(new)) => Vec::from_iter(old.iter().flat_map(|(key, old)| {
            let inner = new.get(key).map_or_else(|| vec![" is missing".into()], |new| differences(old, new, agree));
            inner.into_iter().map(move |path| format!(".{key}{path}"))
        })),
        (Value::Array(old), Value::Array(new)) => Vec::from_iter(old.iter().flat_map(|old| {
            let closest = new.iter().map(|new| differences(old, new, agree)).min_by_key(Vec::len);
            closest.unwrap_or_else(|| vec![" is empty".into()])
        })),
        _ => Vec::from_iter((!agree(old, new)).then(|| format!(" was {old}, and is {new}"))),
    }
}

/// Asserts that `json` has each field of the recorded answer, with the same type. A null says nothing about the type.
#[track_caller]
fn assert_has_fields(name: &str, json: &Value) {
    let agree = |old: &Value, new: &Value| old.is_null() || std::mem::discriminant(old) == std::mem::discriminant(new);
    assert_eq!(differences(&recorded(name).parse().unwrap(), json, agree), [""; 0], "{name}: {json:#}");
}
