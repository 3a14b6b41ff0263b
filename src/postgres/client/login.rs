//! Logging a client in.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::access::AccessCheck;
use super::authenticator::{Authenticator, Request};
use super::console::{ConsoleClient, ConsolePermit};
use super::driver::Driver;
use super::password::AuthExchange;
use super::registry::ClientPermit;
use super::shared::{Prepared, Shared};
use super::{replication, signaller, startup};
use crate::net::{Buffer, ClientAddress, Mailbox, PendingLogin, Socket, proxy};
use crate::postgres::memory::{Account, Reservation, Use};
use crate::postgres::pool::{Admitted, PoolKey};
use crate::postgres::session::{Location, LoginInfo, Session, Settings, application_name};
use crate::postgres::signal::{Codes, Fault, Signal};
use crate::postgres::wire::backend::{Status, auth, authentication};
use crate::postgres::wire::startup::{MAX_PACKET, Packet, Startup};
use crate::postgres::wire::{Notice, SqlState, text};

/// A client gets `connect_timeout` for each step of its login, within these limits.
const MIN_STEP_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_STEP_TIMEOUT: Duration = Duration::from_secs(60);

/// Logs a client in and returns its driver. Cancels, replication and refused logins are served here to their end.
pub(super) async fn log_in(
    shared: Arc<Shared>,
    mut socket: Socket,
    peer: ClientAddress,
    pending: PendingLogin,
) -> Option<Box<Driver>> {
    let (prepared, began) = (shared.control().prepared, Instant::now());
    let timeout = prepared.settings.base.connect_timeout.get();
    let timeout = timeout.map_or(MAX_STEP_TIMEOUT, |it| it.clamp(MIN_STEP_TIMEOUT, MAX_STEP_TIMEOUT));
    let mut address = peer;
    let open = async {
        let identified = proxy::identify(&mut socket, peer, &prepared.settings.proxy_protocol_from).await?;
        address = *identified.as_ref().unwrap_or(&peer);
        let identified = identified.map_err(|refusal| Notice::violation(refusal.message(peer, "postgres")));
        // A refusal waits for the startup packet, because libpq shows no error that answers its request for TLS.
        let (stream, packet) = startup::open(socket, prepared.tls.as_ref()).await?;
        io::Result::Ok((stream, identified.and(packet)))
    };
    let opened = pending.wait(timeout, open).await;
    let opened = opened.unwrap_or_else(|| Err(io::ErrorKind::TimedOut.into()));
    let (stream, packet) =
        opened.inspect_err(|error| tracing::debug!(%address, %error, "a connection ended before it began")).ok()?;
    let memory = Reservation::new(&shared.memory, Use::Login);
    let exchange = AuthExchange { stream, out: Buffer::default(), timeout, pending, memory };
    let mut login = Login { shared: &shared, prepared: &prepared, address, exchange };
    let outcome = match packet {
        Ok(Packet::Cancel(key)) => {
            shared.cancel(key).await;
            // Over TLS, libpq takes a bare hang-up for a failure.
            let AuthExchange { stream, pending, .. } = &mut login.exchange;
            pending.wait(timeout, tokio::io::AsyncWriteExt::shutdown(stream)).await;
            return None;
        }
        Ok(Packet::Startup(startup)) => tokio::select! {
            biased;
            () = shared.until_draining() => Err(Signal::shutdown().into()),
            outcome = shared.logins.track_future(login.authenticate(startup)) => outcome,
        },
        Ok(Packet::Ssl | Packet::Gss) => Err(Notice::violation("encryption has been negotiated already").into()),
        Err(error) => Err(error.into()),
    };
    let AuthExchange { stream, mut out, pending, memory, .. } = login.exchange;
    drop(memory);
    let (Request { pool, settings, startup }, permit, admitted) = match outcome {
        Ok(Outcome::Client(request, permit, admitted)) => (request, permit, *admitted),
        Ok(Outcome::Console(permit)) => {
            let (unsent, unread) = (out, stream.buffer().to_vec());
            shared.console.hand_over(ConsoleClient { stream: stream.into_inner(), unsent, unread, address, permit });
            return None;
        }
        Err(fault) => {
            refuse(&shared, &prepared, address, began, fault, &mut out);
            pending.wait(timeout, stream.into_inner().close(out)).await;
            return None;
        }
    };
    drop(pending);
    authentication(&mut out, auth::OK, &[]);
    out.push(admitted.reported.frames());
    permit.key.write(&mut out);
    Status::Idle.write(&mut out);
    if let Some(connection) = admitted.connection {
        let dialler = pool.pools.cluster.dialler();
        let location = Location { backend: Some(connection.key.pid), ..signaller::location(&pool, None) };
        drop((pool, prepared));
        replication::relay(stream, out, *connection, &permit, &dialler, location, (address, startup)).await;
        return None;
    }
    let grants = Mailbox::new().await;
    let (reported, defaults, waker) = (admitted.reported, admitted.defaults, grants.waker());
    let memory = Account::new(shared.memory.clone());
    let settings = pool.account.share(settings);
    let names_host = prepared.settings.application_name_add_host;
    let login =
        LoginInfo { id: admitted.id, pid: permit.key.pid, names_host, settings, reported, defaults, waker, memory };
    let mut session = Session::new(pool.session_config.clone(), login, Instant::now());
    *session.to_client() = out;
    let early = stream.buffer().to_vec();
    let mut driver = Driver::new(session, stream.into_inner(), address, permit, pool, grants, shared);
    driver.take_early_bytes(&early);
    Some(driver)
}

fn refuse(
    shared: &Shared,
    prepared: &Prepared,
    address: ClientAddress,
    began: Instant,
    fault: Fault,
    out: &mut Buffer,
) {
    let error = match fault {
        Fault::Plain(error) => error,
        Fault::Transient(signal) => {
            shared.signalled(address, signal.reason, began);
            shared.note_problem(None, signal.reason, began);
            signal.at_login().render(&Codes(prepared.settings.signals.clone()))
        }
    };
    shared.failed(address, error.code(), Instant::now());
    if error.code() != SqlState::CONNECTION_FAILURE {
        tracing::info!(%address, error = error.to_string(), "refused a login");
    }
    error.write(out);
}

struct Login<'a> {
    shared: &'a Shared,
    /// The settings at the time when the client connected.
    prepared: &'a Prepared,
    address: ClientAddress,
    exchange: AuthExchange,
}

enum Outcome {
    Client(Request, ClientPermit, Box<Admitted>),
    Console(ConsolePermit),
}

impl Login<'_> {
    async fn authenticate(&mut self, mut startup: Startup) -> Result<Outcome, Fault> {
        let config = &self.prepared.settings;
        startup.negotiate(&mut self.exchange.out);
        // The client's own come later, and so win.
        let parameters = config.route(&startup.user, &startup.database).parameters.iter();
        startup.settings.splice(..0, parameters.map(|(name, value)| (name.as_bytes().into(), value.as_bytes().into())));
        if config.application_name_add_host {
            application_name::add_host(&mut startup.settings, self.address);
        }
        let mut packet = Buffer::default();
        startup.write(&mut packet);
        if packet.len() > MAX_PACKET - 4 {
            return Err(Notice::violation("the startup parameters are too long for the server").into());
        }
        let settings = Settings::new(startup.settings.iter().cloned());
        // The startup packet, the settings and the check of the login each have the parameters.
        self.exchange.reserve(3 * settings.size())?;
        if !self.exchange.pending.has_room {
            return Err(Signal::out_of_descriptors().into());
        }
        let key = PoolKey { user: startup.user.clone(), database: startup.database.clone(), is_for_auth: false };
        let (shared, prepared, address) = (self.shared, self.prepared, self.address);
        let access =
            AccessCheck::new(shared, prepared, self.exchange.stream.get_ref(), address, &startup).run().await?;
        let mut authenticator = Authenticator::new(shared, prepared, address, &mut self.exchange, access);
        if let Some(token) = authenticator.ask_for_token(&key).await? {
            return Ok(Outcome::Console(ConsolePermit::new(shared, &startup, token)?));
        }
        if self.shared.registry.is_full(config.max_clients) {
            return Err(Signal::too_many_clients().into());
        }

        let pool = self.shared.clusters.pool(&key);
        let mut request = Request { settings, startup, pool };
        let admitted = authenticator.run(&mut request).await?;
        let startup = &request.startup;
        // Register only now, so that clients that never log in do not count against `max_clients`.
        let permit = self.shared.registry.register(config.max_clients, startup.replication.is_some());
        let permit = permit.await.ok_or_else(Signal::too_many_clients)?;
        tracing::debug!(address = %self.address, pid = permit.key.pid, user = &*text(&startup.user), "logged a client in");
        Ok(Outcome::Client(request, permit, Box::new(admitted)))
    }
}
