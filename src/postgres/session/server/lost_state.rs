//! What a lost server connection knows of its transaction.

use super::expected::Sent;
use super::pipeline::{Cancel, Pipeline};
use super::recording::{Commit, Record};
use super::state::ServerState;
use crate::net::Buffer;
use crate::postgres::continuity::{Backend, Hindrance};
use crate::postgres::session::client::{Client, Digest};
use crate::postgres::session::loss::{self, Cause, Unanswered};
use crate::postgres::wire::backend::{self, BIND_COMPLETE, CLOSE_COMPLETE, NO_DATA, PARSE_COMPLETE, Status};
use crate::postgres::wire::write;

pub struct LostState {
    pub backend: Backend,
    pub commit: Commit,
    pub is_external: bool,
    pub record: Option<Record>,
    /// Why it may not be replayed.
    pub hindrance: Option<Hindrance>,
    /// How much of the record the client has had replies to, and their digest. That part commits nothing.
    pub answered: usize,
    pub seen: Digest,
    pub losses: u8,
    /// The server was running one of the client's statements.
    pub was_working: bool,
}

impl LostState {
    pub(super) fn new(cause: &Cause, client: &mut Client, server: &mut ServerState) -> Result<Self, Option<Hindrance>> {
        let (pipeline, dirty) = (&mut server.pipeline, &server.dirty);
        let (config, is_external) = (client.state.config.clone(), server.marks.is_external());
        let commit = pipeline.requests().front().filter(|request| {
            let awaits_execute = request.is_extended && request.flow.ends && !request.has_committed;
            request.is_closed && pipeline.awaited_results() == usize::from(awaits_execute)
        });
        let (commit, is_copying) = (commit.and_then(|request| server.marks.commit(request)), pipeline.is_copying());
        let lost = Unanswered { requests: pipeline.request_list(), is_copying, commit };
        let commit = loss::assess(cause, &client.transaction, &lost).map_err(|hindrance| match hindrance? {
            _ if server.backend.is_none() => Some(Hindrance::Unsupported),
            Hindrance::NoTransactionId if !config.resolve_commits => Some(Hindrance::Disabled),
            Hindrance::NoTransactionId if is_external => Some(Hindrance::ExternalEffects),
            hindrance => Some(hindrance),
        })?;
        let is_read = commit == Commit::Irrelevant;
        let backend = server.backend.clone().ok_or((!is_read).then_some(Hindrance::Unsupported))?;

        let (requests, seen, losses) = (pipeline.requests(), client.writer.seen(), server.recording.losses());
        let next_start = requests.get(1).map_or(pipeline.journal().end(), |next| next.start);
        let answered_until = requests.front().map_or(next_start, |first| {
            let is_lone = client.transaction.is_none() && !first.flow.delimits;
            let has_replies = if is_lone { !seen.is_empty() } else { first.has_replies };
            if has_replies { first.commit_at.unwrap_or(next_start) } else { first.start }
        });
        let record = server.recording.take_record(pipeline.journal());
        let has_own_timeout = dirty.own_timeout().is_some()
            || client.state.settings.query_timeout().is_some()
            || requests.iter().any(|request| request.timeout.is_some());
        let may_have_run_more = commit != Commit::NotSent && requests.iter().skip(1).any(|it| it.flow.uses_data());
        let hindrances = [
            (!config.replay_transactions, Hindrance::Disabled),
            (pipeline.cancel() != Cancel::None || client.reader.rejection().is_some(), Hindrance::Cancelled),
            (dirty.may_be_pinned(&client.state) || !dirty.irreplaceable(&client.state).is_empty(), Hindrance::Pinned),
            (server.recording.is_partial() || may_have_run_more, Hindrance::Pipelined),
            (record.is_none(), pipeline.journal().why_dropped()),
            (client.reader.is_inside_large(), Hindrance::TooLarge),
        ];
        let hindrance = hindrances.into_iter().find_map(|(applies, hindrance)| applies.then_some(hindrance));
        let hindrance = hindrance.or(loss::hindrance(cause, losses, has_own_timeout));
        if is_read && (hindrance.is_some() || is_external || !config.replay_reads) {
            return Err(None);
        }
        Ok(Self {
            backend,
            commit,
            is_external,
            hindrance,
            answered: record.as_ref().map_or(0, |record| (answered_until - record.start.position) as usize),
            record,
            seen,
            losses,
            was_working: requests.front().is_some_and(|it| it.commit_at.is_none()) && pipeline.is_reply_due(),
        })
    }
}

/// The replies that the oldest request still expects, given that it has committed.
pub(super) fn answer_to_commit(pipeline: &Pipeline) -> Buffer {
    let (mut out, has_tag) = (Buffer::default(), pipeline.requests().front().is_some_and(|it| it.has_committed));
    for expected in pipeline.expected() {
        match expected.sent {
            Sent::Parse => write(&mut out, PARSE_COMPLETE, &[]),
            Sent::Bind => write(&mut out, BIND_COMPLETE, &[]),
            Sent::Close => write(&mut out, CLOSE_COMPLETE, &[]),
            Sent::Describe => write(&mut out, NO_DATA, &[]),
            Sent::Execute | Sent::Query if !has_tag => backend::command_complete(&mut out, "COMMIT"),
            _ => {}
        }
        if expected.ends_request() {
            Status::Idle.write(&mut out);
            break;
        }
    }
    out
}
