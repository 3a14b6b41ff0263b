//! Taking a new client in: TLS, its greeting, a seat and a broker. Or telling it why not.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use fastrand::Rng;
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use super::Shared;
use super::driver::Driver;
use super::handshake::{self, Agreement};
use super::redial::PATIENCE;
use crate::amqp::broker::{Conversation, Error, KEEPALIVE};
use crate::amqp::relay::{Relay, Terms};
use crate::amqp::resume::BACKOFF;
use crate::amqp::wire::{GREETING, Method, code};
use crate::net::{self, Stream};

/// The longest that a new client waits for a broker to come back. Few clients would wait longer.
const MAX_WAIT: Duration = Duration::from_secs(10);
/// Some older libraries ask for 0-9 and speak 0-9-1, which RabbitMQ allows.
const OLD_GREETING: &[u8; 8] = b"AMQP\x01\x01\x00\x09";

pub(super) async fn log_in(shared: &Arc<Shared>, socket: TcpStream, address: IpAddr) -> Option<Box<Driver>> {
    let (mut client, greeting) = timeout(PATIENCE, greet(shared, socket, address)).await.ok()??;
    if ![GREETING, OLD_GREETING].contains(&&greeting) {
        client.outbox.push(GREETING);
        client.farewell().await;
        return None;
    }
    let Some(seat) = shared.seats.take() else {
        let why = "NOT_ALLOWED - riprap has as many clients as amqp.max_clients allows; try again later";
        return refuse(client, address, code::NOT_ALLOWED, why).await;
    };
    let mut broker = match await_broker(shared).await {
        Ok(broker) => broker,
        Err(error) => {
            let why = format!("CONNECTION_FORCED - riprap: {error}");
            return refuse(client, address, code::CONNECTION_FORCED, &why).await;
        }
    };
    let Agreement { login, capabilities, introduction, frame_limit, client_heartbeat } =
        match timeout(PATIENCE, handshake::relay(&mut client, &mut broker)).await {
            Ok(Ok(agreement)) => agreement,
            outcome => {
                let error = outcome.ok().and_then(Result::err).unwrap_or(Error::Silent);
                if let Error::Malformed(malformed) = error {
                    let (code, why) = malformed.reply();
                    client.say(0, Method::close(code, &why));
                }
                tracing::debug!(%address, ?error, "an AMQP login failed");
                drop(seat);
                tokio::join!(client.farewell(), broker.farewell());
                return None;
            }
        };
    let terms = Terms {
        id: shared.next_id.fetch_add(1, Relaxed),
        address,
        login: Arc::new(login),
        capabilities,
        frame_limit,
        client_heartbeat,
        broker_heartbeat: introduction.tuning.heartbeat,
    };
    let relay = Relay::new(terms, shared.orders.borrow().clone(), shared.commons.clone(), Rng::new(), Instant::now());
    Some(Driver::new(relay, client, broker, introduction, shared.clone(), seat))
}

/// Waits out the start of an outage, but not one that has lasted `outage_timeout`.
async fn await_broker(shared: &Shared) -> Result<Conversation, Error> {
    let (began, mut rng, mut failures) = (Instant::now(), Rng::new(), 0);
    loop {
        let error = match shared.dial().await {
            Ok(broker) => return Ok(broker),
            Err(error) => error,
        };
        let pause = BACKOFF.pause(failures, &mut rng);
        let opens_at = shared.commons.watch.view().breaker.opens_at(shared.orders.borrow().outage_timeout);
        if opens_at.into_iter().chain([began + MAX_WAIT]).any(|end| end <= Instant::now() + pause) {
            return Err(error);
        }
        sleep(pause).await;
        failures += 1;
    }
}

async fn greet(shared: &Shared, socket: TcpStream, address: IpAddr) -> Option<(Conversation, [u8; 8])> {
    net::tune_for_stalls(&socket, KEEPALIVE).ok()?;
    let acceptor = shared.acceptor.lock().clone();
    let stream = match acceptor {
        None => Stream::Plain(socket),
        Some(acceptor) => {
            let failed = |error: &_| tracing::debug!(%address, %error, "an AMQP client's TLS failed");
            Stream::tls(acceptor.accept(socket).await.inspect_err(failed).ok()?)
        }
    };
    let mut client = Conversation::new(stream);
    let greeting = client.greeting().await.ok()?;
    Some((client, greeting))
}

async fn refuse<T>(mut client: Conversation, address: IpAddr, code: u16, why: &str) -> Option<T> {
    tracing::warn!(%address, why, "refused an AMQP client");
    // However that goes, the client is then hung up on.
    let _ = timeout(PATIENCE, handshake::refuse(&mut client, code, why)).await;
    client.farewell().await;
    None
}
