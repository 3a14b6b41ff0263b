//! Does for a session what its driver and its pool would, one move at a time.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Wake;
use std::time::{Duration, Instant};

use super::model::{Database, Server};
use super::{Script, seconds, summary};
use crate::config::Mode;
use crate::postgres::continuity::tests::model::Outage;
use crate::postgres::continuity::{Evidence, Inquiry, Outcome, Verdict, judge};
use crate::postgres::memory::{Account, Budget};
use crate::postgres::notifications::{Feed, Hub};
use crate::postgres::session::{
    Action, CheckoutRequest, CloseReason, Event, LoginInfo, PinLimit, PinSlots, Reported, ServerConnection, Session,
    SessionConfig, Settings, Surveyor,
};
use crate::postgres::signal::Signal;

pub const QUERY_TIMEOUT: u64 = 30;
pub const IDLE_TIMEOUT: u64 = 60;
pub const CONNECT_TIMEOUT: u64 = 15;

pub struct Harness {
    pub session: Session,
    pub now: Instant,
    pub server: Option<Server>,
    pub pool: Rc<RefCell<Pool>>,
    pub database: Rc<RefCell<Database>>,
    /// Everything that the client has read, and how much of that a test has been shown.
    pub heard: Vec<u8>,
    shown: usize,
    pub waiting: Option<CheckoutRequest>,
    pub inquiry: Option<Inquiry>,
    /// What became of each lost transaction.
    pub outcomes: Vec<Outcome>,
    pub is_cancelling: bool,
    pub closes: Vec<CloseReason>,
    /// How many more bytes the network will carry to the server, and from it.
    pub up: usize,
    pub down: usize,
    pub is_reading: bool,
    pub is_pool_full: bool,
    pub id: u32,
    is_woken: Arc<Flag>,
}

#[derive(Default)]
struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Relaxed);
    }
}

pub struct Pool {
    session_config: Arc<SessionConfig>,
    pub idle: Vec<(Box<ServerConnection>, Server)>,
    /// The listening connection, whose server answers at once.
    pub feed: Feed,
    pub clients: u32,
    pub memory: Arc<Budget>,
    /// Changes with each restart of the server.
    pub server_start: u8,
    /// What decides a look-up. Without it the server counts as one that tells nothing of its transactions.
    pub judge: Option<fn(&Inquiry, &Evidence) -> Verdict>,
}

impl Harness {
    /// The first client of a pool. Its statements are numbered from 1000, and the next one's from 2000.
    pub fn new() -> Self {
        Self::in_mode(Mode::Auto)
    }

    /// Its pool runs no survey, and takes the database to have no code.
    pub fn in_mode(mode: Mode) -> Self {
        Self::with(mode, Surveyor::fixed(Default::default()))
    }

    pub fn surveying(mode: Mode) -> Self {
        Self::with(mode, Surveyor::default())
    }

    /// Its server tells what became of a transaction.
    pub fn with_evidence(self) -> Self {
        self.pool.borrow_mut().judge = Some(judge);
        self
    }

    fn with(mode: Mode, surveyor: Surveyor) -> Self {
        let session_config =
            Self::config(mode, PinSlots::new(2, PinLimit::of(usize::MAX)), Arc::new(surveyor), Arc::default());
        let feed = session_config.notifications.feed().unwrap();
        let pool = Pool {
            session_config,
            idle: Vec::new(),
            feed,
            clients: 0,
            memory: Budget::new(usize::MAX),
            server_start: 0,
            judge: None,
        };
        Self::join(Rc::new(pool.into()), Rc::default(), Instant::now())
    }

    /// What a reload would give the pool.
    pub fn reloaded_config(&self) -> Arc<SessionConfig> {
        let old = &self.pool.borrow().session_config;
        Self::config(Mode::Auto, old.pins.clone(), old.surveyor.clone(), old.notifications.clone())
    }

    fn config(mode: Mode, pins: PinSlots, surveyor: Arc<Surveyor>, notifications: Arc<Hub>) -> Arc<SessionConfig> {
        Arc::new(SessionConfig {
            user: b"app"[..].into(),
            mode,
            query_timeout: Some(seconds(QUERY_TIMEOUT)),
            idle_timeout: Some(seconds(IDLE_TIMEOUT)),
            connect_timeout: Some(seconds(CONNECT_TIMEOUT)),
            replay_reads: true,
            resolve_commits: true,
            replay_transactions: true,
            max_journal: 1 << 20,
            replays: Default::default(),
            max_prepared: 2,
            pin_on: Default::default(),
            codes: Default::default(),
            lock_timeout: None,
            pins,
            surveyor,
            notifications,
            sequences: Arc::default(),
            parsed: Default::default(),
        })
    }

    /// Another client of the same pool.
    pub fn neighbour(&self) -> Self {
        Self::join(self.pool.clone(), self.database.clone(), self.now)
    }

    fn join(pool: Rc<RefCell<Pool>>, database: Rc<RefCell<Database>>, now: Instant) -> Self {
        pool.borrow_mut().clients += 1;
        let (id, session_config) = (pool.borrow().clients, pool.borrow().session_config.clone());
        let is_woken = Arc::<Flag>::default();
        let login = LoginInfo {
            names_host: false,
            id: id.into(),
            pid: 7,
            settings: Settings::default(),
            reported: defaults(),
            defaults: Arc::default(),
            waker: is_woken.clone().into(),
            memory: Account::new(pool.borrow().memory.clone()),
        };
        Self {
            session: Session::new(session_config, login, now),
            now,
            server: None,
            pool,
            database,
            heard: Vec::new(),
            shown: 0,
            waiting: None,
            inquiry: None,
            outcomes: Vec::new(),
            is_cancelling: false,
            closes: Vec::new(),
            up: usize::MAX,
            down: usize::MAX,
            is_reading: true,
            is_pool_full: false,
            id,
            is_woken,
        }
    }

    /// Sends `script` in one write, and gives all that the client hears next.
    pub fn ask(&mut self, script: Script) -> String {
        self.send(&script.bytes);
        self.hear()
    }

    /// Lets everything happen that can, and gives what the client has heard since the last time.
    pub fn hear(&mut self) -> String {
        self.settle();
        let shown = std::mem::replace(&mut self.shown, self.heard.len());
        summary(&self.heard[shown..])
    }

    pub fn settle(&mut self) {
        let mut moves = 0..100_000;
        while self.grant()
            | self.look_up()
            | self.carry_up(usize::MAX)
            | self.carry_down(usize::MAX)
            | self.read(usize::MAX)
            | self.resume()
            | self.check_memory()
        {
            moves.next().expect("the session goes round in circles");
        }
    }

    /// Has the listening connection answer, and runs the session if it has been woken. Says whether it has.
    pub fn resume(&mut self) -> bool {
        let commands = self.pool.borrow().feed.next_batch(false);
        commands.iter().for_each(|_| self.pool.borrow().feed.answered(None));
        let is_woken = self.is_woken.0.swap(false, Ordering::Relaxed);
        if is_woken {
            self.tell(|session, now| _ = session.resume(now));
        }
        is_woken || !commands.is_empty()
    }

    pub fn check_memory(&mut self) -> bool {
        let mut has_changed = false;
        self.tell(|session, now| has_changed = session.check_memory(0, now));
        has_changed
    }

    pub fn wait(&mut self, time: Duration) -> String {
        self.now += time;
        self.tell(Session::tick);
        self.hear()
    }

    /// How long it is until the session's deadline.
    pub fn time_left(&self) -> Option<Duration> {
        Some(self.session.deadline()?.saturating_duration_since(self.now))
    }

    pub fn ran(&self) -> Vec<u32> {
        self.database.borrow().ran.clone()
    }

    pub fn committed(&self) -> Vec<u32> {
        self.database.borrow().storage.committed().into_iter().filter(|number| *number > 0).collect()
    }

    pub fn server(&mut self) -> &mut Server {
        self.server.as_mut().expect("the client holds no connection")
    }

    pub fn send(&mut self, bytes: &[u8]) {
        self.tell(|session, now| session.client_sent(bytes, now));
    }

    pub fn grant(&mut self) -> bool {
        let Some(checkout) = self.waiting.filter(|_| !self.is_pool_full) else {
            return false;
        };
        let idle = checkout.opened_after.is_none().then(|| self.pool.borrow_mut().idle.pop());
        self.give(idle.flatten().unwrap_or_else(|| self.dial()));
        true
    }

    pub fn dial(&self) -> (Box<ServerConnection>, Server) {
        let mut connection =
            ServerConnection::new(1, &[self.pool.borrow().server_start], defaults(), Arc::default(), self.now);
        if self.pool.borrow().judge.is_some() {
            connection.set_backend(self.database.borrow_mut().storage.log_in());
        }
        (connection, Server::new(self.database.clone()))
    }

    pub fn give(&mut self, (connection, mut server): (Box<ServerConnection>, Server)) {
        server.engine.client = self.id;
        (self.server, self.waiting) = (Some(server), None);
        self.tell(|session, now| session.granted(connection, now));
    }

    pub fn refuse(&mut self) {
        if self.waiting.take().is_some() {
            self.tell(|session, now| session.refused(Signal::pool_timeout().into(), now));
        }
    }

    pub fn carry_up(&mut self, most: usize) -> bool {
        let Some((server, out)) = self.server.as_mut().zip(self.session.to_server()) else {
            return false;
        };
        let count = out.len().min(most).min(self.up);
        if count > 0 {
            server.receive(&out[..count]);
            out.consume(count);
            self.up -= count;
            self.tell(Session::server_read);
        }
        count > 0
    }

    pub fn carry_down(&mut self, most: usize) -> bool {
        let Some(server) = self.server.as_mut().filter(|_| self.session.wants_server_bytes()) else {
            return false;
        };
        let bytes = server.wire[..server.wire.len().min(most).min(self.down)].to_vec();
        server.wire.consume(bytes.len());
        self.down -= bytes.len();
        if !bytes.is_empty() {
            self.tell(|session, now| session.server_sent(&bytes, now));
        }
        !bytes.is_empty()
    }

    pub fn read(&mut self, most: usize) -> bool {
        let out = self.session.to_client();
        let count = out.len().min(if self.is_reading { most } else { 0 });
        if count > 0 {
            self.heard.extend(&out[..count]);
            out.consume(count);
            self.tell(Session::client_read);
        }
        count > 0
    }

    /// Answers the session's inquiry, and says whether it had one.
    pub fn look_up(&mut self) -> bool {
        let Some(inquiry) = self.inquiry.take().filter(|_| self.session.is_looking_up()) else { return false };
        let evidence = self.database.borrow_mut().storage.evidence(&inquiry);
        let Verdict::Found(finding) = self.pool.borrow().judge.unwrap()(&inquiry, &evidence) else {
            panic!("the model's backends end at once, and it has no synchronous standby");
        };
        self.tell(|session, now| session.looked_up(finding, now));
        true
    }

    /// Ends every connection. The session has yet to notice.
    pub fn suffer(&mut self, outage: Outage) {
        self.database.borrow_mut().storage.suffer(outage);
        let mut pool = self.pool.borrow_mut();
        pool.idle.clear();
        pool.server_start = pool.server_start.wrapping_add(1);
    }

    /// The link to the server breaks, if there is one.
    pub fn cut(&mut self) {
        if self.server.is_some() {
            self.tell(Session::server_left);
        }
    }

    /// The cancel that is on its way reaches the server, or is given up.
    pub fn end_cancel(&mut self, delivered: bool) {
        if std::mem::take(&mut self.is_cancelling) {
            if delivered {
                self.server().cancel();
            }
            self.tell(|session, now| session.cancel_ended(delivered, now));
        }
    }

    /// Gives the session an event, and carries out its actions.
    pub fn tell(&mut self, event: impl FnOnce(&mut Session, Instant)) {
        event(&mut self.session, self.now);
        while let Some(event) = self.session.next_event() {
            if let Event::Recovered(outcome) = event {
                self.outcomes.push(outcome);
            }
        }
        let mut has_asked = false;
        while let Some(action) = self.session.next_action() {
            match action {
                Action::Acquire => {
                    assert!(self.server.is_none() && self.waiting.is_none());
                    // The session may have stopped waiting already.
                    (self.waiting, has_asked) = (self.session.checkout_request(), true);
                }
                Action::Withdraw => assert!(self.waiting.take().is_some() || has_asked),
                Action::Release(connection) => self.release(connection),
                Action::Close(closing, _) => {
                    // The server goes on with whatever it has been sent.
                    while self.server().wake() {}
                    (self.server, self.is_cancelling) = (None, false);
                    (self.up, self.down) = (usize::MAX, usize::MAX);
                    self.closes.push(closing);
                }
                Action::Cancel => self.is_cancelling = true,
                Action::LookUp(inquiry) => self.inquiry = Some(*inquiry),
            }
        }
    }

    fn release(&mut self, mut connection: Box<ServerConnection>) {
        assert!(!self.is_cancelling, "a cancel could hit the next client");
        let mut server = self.server.take().unwrap();
        // The rest of a COPY that has failed, which the server ignores.
        server.receive(&std::mem::take(connection.output()));
        server.assert_clean();
        if !server.is_dead() {
            self.pool.borrow_mut().idle.push((connection, server));
        }
    }
}

fn defaults() -> Reported {
    let mut reported = Reported::default();
    reported.set(b"standard_conforming_strings", b"on");
    reported
}
