//! The troubles in a status, as lines for a terminal.

use std::time::Duration;

use serde_json::Value;

use crate::admin::json::age;
use crate::admin::{duration, items, with_flags};
use crate::cli::terminal::{escape, text};

/// The headline, and each trouble with all that is known of it. `flags` tell a suggested command how to reach riprap.
pub fn describe(status: &Value, flags: &str) -> Vec<String> {
    let mut lines = vec![text(&status["headline"])];
    for trouble in items(&status["troubles"]) {
        lines.extend([String::new(), format!("  {}", heading(status, trouble))]);
        let facts =
            items(&trouble["affected"]).chain([&trouble["cause"], &trouble["doing"]]).filter(|it| it.is_string());
        let commands = items(&trouble["commands"]).flat_map(|it| {
            [format!("{}:", text(&it["purpose"])), format!("  {}", escape(&with_flags(&text(&it["command"]), flags)))]
        });
        let details = facts.map(text).chain(items(&trouble["holders"]).map(holder)).chain(commands);
        lines.extend(details.map(|line| format!("    {line}")));
    }
    lines
}

/// What a trouble is, where, and for how long.
pub fn heading(status: &Value, trouble: &Value) -> String {
    let part = |field: &str, before: &str| trouble[field].as_str().map(|it| format!("{before}{}", escape(it)));
    let since = age(status, &trouble["since"]).map(|age| format!(" (for {})", duration(age)));
    [part("title", ""), part("subject", ": "), part("replica", ", at "), since].into_iter().flatten().collect()
}

pub fn seconds(value: &Value) -> String {
    value.as_f64().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).map_or("-".into(), duration)
}

fn holder(client: &Value) -> String {
    let [id, user, address, state] = ["id", "user", "address", "state"].map(|field| text(&client[field]));
    let name = client["application_name"].as_str().filter(|name| !name.is_empty());
    let name = name.map(|name| format!("{}, ", escape(name))).unwrap_or_default();
    let statement = client["statement"].as_str().map(|sql| format!(": {}", escape(sql))).unwrap_or_default();
    let (held, state) = (seconds(&client["held_seconds"]), state.replace('_', " "));
    format!("Client {id} ({name}{user} from {address}) has held a connection for {held}, and is {state}{statement}")
}
