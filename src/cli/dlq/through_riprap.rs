//! `riprap dlq replay --admin`: a running riprap does the replay, so the command needs no password for the broker.

use super::messages;
use super::target::Target;
use crate::admin::replay_call;
use crate::cli::admin::{self, Reports};
use crate::cli::failure::Failure;
use crate::cli::terminal::{escape, text};

pub async fn replay(riprap: &admin::Target, vhost: Option<&str>, target: &Target) -> Result<(), Failure> {
    let call = replay_call(vhost.unwrap_or("/"), target.queue());
    let (report, to) = (Reports::fetch(&riprap.remote()?, call).await?.report, escape(target.queue()));
    if let Some(count) = report["replayed"].as_u64().and_then(|count| count.try_into().ok()) {
        target.report(
            "replayed",
            count,
            &format!("Replayed {} from {} to {to}.", messages(count), text(&report["from"])),
        )?;
    }
    Failure::check_none(
        report["error"].as_str().map(|why| Failure::runtime(format!("replay to {to}"), escape(why))).into_iter(),
    )
}
