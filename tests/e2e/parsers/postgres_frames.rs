//! Whatever a client and its server send, the session ends once both have gone.

use std::sync::Arc;
use std::time::{Duration, Instant};

use riprap::config::Mode;
use riprap::net::Buffer;
use riprap::postgres::memory::{Account, Budget};
use riprap::postgres::session::{
    Action, LoginInfo, PinLimit, PinSlots, Reported, ServerConnection, Session, SessionConfig, Settings, Surveyor,
};
use riprap::postgres::signal::Signal;
use riprap::postgres::wire::write;

fn session(now: Instant) -> Session {
    let session_config = SessionConfig {
        user: b"app"[..].into(),
        mode: Mode::Auto,
        query_timeout: Some(Duration::from_secs(30)),
        idle_timeout: Some(Duration::from_secs(60)),
        connect_timeout: Some(Duration::from_secs(15)),
        replay_reads: true,
        resolve_commits: true,
        replay_transactions: true,
        max_journal: 1 << 20,
        replays: Default::default(),
        max_prepared: 2,
        pin_on: Default::default(),
        codes: Default::default(),
        lock_timeout: None,
        pins: PinSlots::new(2, PinLimit::of(usize::MAX)),
        surveyor: Arc::new(Surveyor::fixed(Default::default())),
        notifications: Arc::default(),
        sequences: Arc::default(),
        parsed: Default::default(),
    };
    let login = LoginInfo {
        names_host: false,
        id: 1,
        pid: 1,
        settings: Settings::default(),
        reported: Reported::default(),
        defaults: Arc::default(),
        waker: std::task::Waker::noop().clone(),
        memory: Account::new(Budget::new(usize::MAX)),
    };
    Session::new(Arc::new(session_config), login, now)
}

/// The input is a series of steps: a letter, a length and that many bytes. `C` and `S` are a message
/// from the client or the server, `c` and `s` raw bytes, and the other letters events.
pub fn check(mut input: &[u8]) {
    let (mut now, mut idle) = (Instant::now(), None);
    let mut session = session(now);
    while let [step, length, rest @ ..] = input {
        let bytes;
        (bytes, input) = rest.split_at(rest.len().min((*length).into()));
        let mut sent = Buffer::default();
        match bytes {
            [tag, body @ ..] if step.is_ascii_uppercase() => write(&mut sent, *tag, &[body]),
            _ => sent.push(bytes),
        }
        match step.to_ascii_lowercase() {
            b'c' if session.wants_client_bytes() => session.client_sent(&sent, now),
            b's' => session.server_sent(&sent, now),
            b'l' => session.server_left(now),
            b'x' => session.cancel(now),
            b'e' => session.cancel_ended(bytes.is_empty(), now),
            b'r' => session.refused(Signal::pool_timeout().into(), now),
            b'g' if session.is_waiting() => {
                session.granted(
                    idle.take()
                        .unwrap_or_else(|| ServerConnection::new(1, b"", Reported::default(), Arc::default(), now)),
                    now,
                );
            }
            b't' => {
                now = session.deadline().unwrap_or(now).max(now);
                session.tick(now);
            }
            _ => {}
        }
        while let Some(action) = session.next_action() {
            if let Action::Release(connection) = action {
                idle = Some(connection);
            }
        }
        session.to_server().into_iter().for_each(Buffer::clear);
        session.server_read(now);
        session.to_client().clear();
        session.client_read(now);
    }
    session.client_left(now);
    session.tick(now + Duration::from_secs(2));
    session.server_left(now);
    assert!(session.is_over());
}
