//! Logging a client in.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::net::TcpStream;

use super::exchange::Exchange;
use super::roster::Seat;
use super::{Driver, Rules, Shared, lookup, opening, replication, waiting};
use crate::config::AuthMethod;
use crate::net::{self, Buffer, Mailbox, Stranger};
use crate::postgres::auth::Credential;
use crate::postgres::pool::{Admitted, Denied, Pool, PoolKey};
use crate::postgres::session::{Greeted, Session, Settings};
use crate::postgres::signal::{Codes, Fault, Signal};
use crate::postgres::wire::backend::{Status, auth, authentication};
use crate::postgres::wire::startup::{MAX_PACKET, Packet, Startup};
use crate::postgres::wire::{Notice, SqlState, text};

/// A client gets `connect_timeout` for each step of its own, within these limits.
const LEAST_PATIENCE: Duration = Duration::from_secs(5);
const MOST_PATIENCE: Duration = Duration::from_secs(60);

/// The driver for a client that is logged in. Every other kind of connection is served to its end.
pub(super) async fn log_in(
    shared: Arc<Shared>,
    socket: TcpStream,
    address: IpAddr,
    stranger: Stranger,
) -> Option<Box<Driver>> {
    let rules = shared.regime().rules;
    let patience = rules.settings.connect_timeout.get().unwrap_or(MOST_PATIENCE).clamp(LEAST_PATIENCE, MOST_PATIENCE);
    let opened = stranger.wait(patience, opening::open(socket, &rules.acceptor)).await;
    let opened = opened.unwrap_or_else(|| Err(io::ErrorKind::TimedOut.into()));
    let (stream, packet) =
        opened.inspect_err(|error| tracing::debug!(%address, %error, "a connection ended before it began")).ok()?;
    let exchange = Exchange { stream, out: Buffer::default(), patience, stranger };
    let mut login = Login { shared: &shared, rules: &rules, address, exchange };
    let entry = match packet {
        Ok(Packet::Cancel(key)) => {
            shared.cancel(key).await;
            // Over TLS, libpq takes a bare hang-up for a failure.
            let Exchange { stream, stranger, .. } = &mut login.exchange;
            stranger.wait(patience, tokio::io::AsyncWriteExt::shutdown(stream)).await;
            return None;
        }
        Ok(Packet::Startup(startup)) => tokio::select! {
            biased;
            () = shared.until_draining() => Err(Signal::shutdown().into()),
            entry = login.enter(&startup) => entry,
        },
        Ok(Packet::Ssl | Packet::Gss) => Err(opening::violation("encryption has been negotiated already").into()),
        Err(error) => Err(error.into()),
    };
    let Exchange { stream, mut out, stranger, .. } = login.exchange;
    let Entry { seat, pool, settings, admitted } = match entry {
        Ok(entry) => entry,
        Err(fault) => {
            refuse(&shared, &rules, address, fault, &mut out);
            stranger.wait(patience, stream.into_inner().farewell(out)).await;
            return None;
        }
    };
    drop(stranger);
    authentication(&mut out, auth::OK, &[]);
    out.push(admitted.greeting.frames());
    seat.key.write(&mut out);
    Status::Idle.write(&mut out);
    if let Some(connection) = admitted.connection {
        let dialler = pool.pools.cluster.dialler();
        drop((pool, rules));
        replication::relay(stream, out, *connection, &seat, &dialler).await;
        return None;
    }
    let greeted = Greeted { id: seat.id, pid: seat.key.pid, settings, reported: admitted.greeting };
    let mut session = Session::new(pool.terms.clone(), greeted, Instant::now());
    *session.to_client() = out;
    let early = stream.buffer().to_vec();
    let mut driver = Driver::new(session, stream.into_inner(), address, seat, pool, Mailbox::new().await, shared);
    driver.catch_up(&early);
    Some(driver)
}

fn refuse(shared: &Shared, rules: &Rules, address: IpAddr, fault: Fault, out: &mut Buffer) {
    let error = match fault {
        Fault::Plain(error) => error,
        Fault::Transient(signal) => {
            shared.signalled(address, signal.reason);
            signal.at_login().render(&Codes(rules.settings.signals.clone()))
        }
    };
    if error.code() != SqlState::CONNECTION_FAILURE {
        tracing::info!(%address, error = error.to_string(), "refused a login");
    }
    error.write(out);
}

struct Login<'a> {
    shared: &'a Shared,
    /// Those in force when the client connected.
    rules: &'a Rules,
    address: IpAddr,
    exchange: Exchange,
}

struct Entry {
    seat: Seat,
    pool: Arc<Pool>,
    settings: Settings,
    admitted: Admitted,
}

impl Login<'_> {
    async fn enter(&mut self, startup: &Startup) -> Result<Entry, Fault> {
        let config = &self.rules.settings;
        startup.negotiate(&mut self.exchange.out);
        if config.tls.require && !self.exchange.is_tls() {
            return Err(unauthorized("riprap requires TLS here", "Connect with sslmode=require."));
        }
        let mut packet = Buffer::default();
        startup.write(&mut packet);
        if packet.len() > MAX_PACKET - 4 {
            return Err(opening::violation("the startup parameters are too long for the server").into());
        }
        if !self.exchange.stranger.has_room {
            return Err(Signal::out_of_descriptors().into());
        }
        if self.shared.roster.is_full(config.max_clients) {
            return Err(Signal::too_many_clients().into());
        }

        let key = PoolKey { user: startup.user.clone(), database: startup.database.clone(), is_for_auth: false };
        let mut pool = self.shared.clusters.pool(&key);
        let _ = net::retune(self.exchange.tcp(), pool.route.keepalive.get());
        let settings = Settings::new(startup.settings.iter().cloned());
        let admitted = match config.auth.method {
            AuthMethod::Passthrough => self.pass_through(&mut pool, startup, &settings).await?,
            AuthMethod::Scram => self.scram(&mut pool, startup, &settings).await?,
        };
        // Only now, so that those who never log in keep nobody out.
        let seat = self.shared.roster.seat(config.max_clients, startup.replication.is_some());
        let seat = seat.await.ok_or_else(Signal::too_many_clients)?;
        tracing::debug!(address = %self.address, pid = seat.key.pid, user = &*text(&startup.user), "logged a client in");
        Ok(Entry { seat, pool, settings, admitted })
    }

    async fn admit(
        &self,
        pool: &mut Arc<Pool>,
        startup: &Startup,
        settings: &Settings,
        offered: &Credential,
    ) -> Result<Admitted, Denied> {
        let admit = |pool: Arc<Pool>| async move { pool.admit(startup, settings, offered).await };
        waiting::ask(self.shared, self.exchange.tcp(), pool, admit).await.map_err(Denied::Fault)?
    }

    async fn pass_through(
        &mut self,
        pool: &mut Arc<Pool>,
        startup: &Startup,
        settings: &Settings,
    ) -> Result<Admitted, Fault> {
        let config = &self.rules.settings;
        let mut outcome = self.admit(pool, startup, settings, &Credential::None).await;
        if matches!(outcome, Err(Denied::NeedsPassword)) {
            if !(self.exchange.is_tls() || self.address.to_canonical().is_loopback() || config.auth.allow_cleartext) {
                return Err(unauthorized(
                    "riprap does not take a password in clear text from another host without TLS",
                    "Connect with TLS (sslmode=require), or set postgres.auth.method to \"scram\", \
                     or, on a network that you trust, set postgres.auth.allow_cleartext.",
                ));
            }
            let password = self.exchange.password().await?;
            outcome = self.admit(pool, startup, settings, &password).await;
        }
        let admitted = outcome.map_err(|denied| denial(denied, startup))?;
        if admitted.trusted && !(config.listen.ip().to_canonical().is_loopback() || config.auth.allow_trust) {
            return Err(unauthorized(
                "the server asks riprap for no password, so riprap cannot tell who is connecting",
                "Have pg_hba.conf ask riprap's address for a password, or have riprap listen on loopback alone, \
                 or set postgres.auth.allow_trust to let anyone in.",
            ));
        }
        Ok(admitted)
    }

    async fn scram(&mut self, pool: &mut Arc<Pool>, startup: &Startup, settings: &Settings) -> Result<Admitted, Fault> {
        let look_up = |pool| lookup::secret(self.shared, self.rules, pool);
        let (verifier, password) = waiting::ask(self.shared, self.exchange.tcp(), pool, look_up).await??;
        let keys = self.exchange.scram(&startup.user, verifier.clone()).await?;
        *pool.account.verifier.lock() = Some(verifier);
        let credential = password.unwrap_or(Credential::Keys(keys));
        self.admit(pool, startup, settings, &credential).await.map_err(|denied| denial(denied, startup))
    }
}

fn denial(denied: Denied, startup: &Startup) -> Fault {
    match denied {
        Denied::NeedsPassword => Notice::wrong_password(&startup.user).into(),
        Denied::Fault(fault) => fault,
    }
}

/// The ways out go in the message, which at login is all that many drivers show.
fn unauthorized(message: &str, ways_out: &str) -> Fault {
    Notice::fatal(SqlState::INVALID_AUTHORIZATION, format!("{message}. {ways_out}")).into()
}
