//! How long riprap waits for a silent server, or for a client that stalls while it holds a connection.

use std::time::{Duration, Instant};

use super::dirty::DirtyState;
use super::own_timeout::{OwnTimeout, UNLIMITED};
use super::pipeline::Pipeline;
use crate::postgres::session::client::Client;
use crate::postgres::session::loss::Cause;

/// What the server gets beyond its own `statement_timeout`, to say that it has passed.
const GRACE: Duration = Duration::from_secs(5);

/// What the server has lately done.
pub struct Activity {
    /// When it last sent something, or was given something to do.
    pub last: Instant,
    pub is_inside_reply: bool,
    /// It is not being read, because the client has not read what it was sent.
    pub waits_for_client: bool,
    /// It runs a statement from which riprap has lifted `query_timeout`.
    pub is_unbounded: bool,
}

/// When the connection is given up for lost, and for what cause.
#[inline]
pub fn deadline(
    client: &Client,
    pipeline: &Pipeline,
    dirty: &DirtyState,
    server: Activity,
) -> Option<(Instant, Cause)> {
    let (config, requests, is_streaming) = (&*client.state.config, pipeline.requests(), client.reader.is_streaming());
    // Outside a request, the only replies are notifications and those to internal queries.
    let is_internal = pipeline.is_running_query() || (requests.is_empty() && server.is_inside_reply);
    if is_internal && !server.waits_for_client {
        let limit = config.query_timeout.map(|timeout| timeout + GRACE).into_iter().chain(config.connect_timeout).min();
        return Some((server.last + limit?.max(GRACE), Cause::Silent));
    }
    let needs_client = pipeline.is_copying() || (requests.len() <= 1 && is_streaming);
    if !server.waits_for_client && (pipeline.backlog() > 0 || (pipeline.is_reply_due() && !needs_client)) {
        // The server flushes after each request, so only the oldest can explain a silence.
        let (flow, statements, own) =
            requests.front().map_or_else(Default::default, |it| (it.flow, it.statements, it.timeout));
        let earlier = || OwnTimeout::limit(dirty.own_timeout(), statements > 1 && !flow.is_plain, &client.state);
        let limit = own.map_or_else(earlier, |it| if it.uses_earlier { it.own.max(earlier()) } else { it.own });
        let mut timeout = Some(limit).filter(|limit| *limit != UNLIMITED && !server.is_unbounded)?;
        // `statement_timeout` does not cover a commit.
        let writes = flow.writes || requests.front().is_some_and(|request| request.may_write);
        if config.query_timeout.is_none_or(|default| timeout < default) && writes {
            let path = flow.path(!client.transaction.is_none());
            timeout = if path.commits || path.commits_at_end { config.query_timeout? } else { timeout };
        }
        return Some((server.last + timeout * statements.clamp(1, 10_000) + GRACE, Cause::Silent));
    }
    // Between requests the server keeps the idle timeout itself, unless it is not being read.
    let is_busy = !requests.is_empty() || is_internal || is_streaming;
    if (is_busy || (server.waits_for_client && !client.transaction.is_none())) && !dirty.overrides().idle_timeout {
        return Some((client.last_activity.max(server.last) + client.state.idle_timeout()?, Cause::ClientStalled));
    }
    None
}
