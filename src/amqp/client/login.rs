//! Taking a new client in: TLS, its greeting, a broker and a seat. Or telling it why not.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use fastrand::Rng;
use futures_util::future::join;
use tokio::net::TcpStream;
use tokio::time::sleep;

use super::Shared;
use super::driver::Driver;
use super::handshake::{self, Agreement};
use super::redial::PATIENCE;
use crate::amqp::broker::{Conversation, Error, KEEPALIVE};
use crate::amqp::relay::{Relay, Terms};
use crate::amqp::resume::BACKOFF;
use crate::amqp::wire::{GREETING, Method, code};
use crate::net::{self, Stranger, Stream};

/// The longest that a new client waits for a broker to come back. Few clients would wait longer.
const MAX_WAIT: Duration = Duration::from_secs(10);
/// Some older libraries ask for 0-9 and speak 0-9-1, which RabbitMQ allows.
const OLD_GREETING: &[u8; 8] = b"AMQP\x01\x01\x00\x09";
const NO_SEAT: &str = "NOT_ALLOWED - riprap has as many clients as amqp.max_clients allows; try again later";
const NO_ROOM: &str = "NOT_ALLOWED - riprap has as many clients as its file descriptors allow; try again later";

pub(super) async fn log_in(
    shared: &Arc<Shared>,
    socket: TcpStream,
    address: IpAddr,
    stranger: Stranger,
) -> Option<Box<Driver>> {
    let (mut client, greeting) = stranger.wait(PATIENCE, greet(shared, socket, address)).await??;
    if ![GREETING, OLD_GREETING].contains(&&greeting) {
        client.outbox.push(GREETING);
        stranger.wait(PATIENCE, client.farewell()).await;
        return None;
    }
    let broker = match (stranger.has_room, shared.seats.are_all_taken()) {
        (false, _) => Err((code::NOT_ALLOWED, NO_ROOM.to_owned())),
        (_, true) => Err((code::NOT_ALLOWED, NO_SEAT.to_owned())),
        _ => (await_broker(shared).await)
            .map_err(|error| (code::CONNECTION_FORCED, format!("CONNECTION_FORCED - riprap: {error}"))),
    };
    let mut broker = match broker {
        Ok(broker) => broker,
        Err((code, why)) => {
            stranger.wait(PATIENCE, handshake::stand_in(&mut client)).await?.ok()?;
            stranger.wait(PATIENCE, refuse(client, address, code, &why)).await;
            return None;
        }
    };
    let agreement = stranger.wait(PATIENCE, handshake::relay(&mut client, &mut broker)).await?;
    let Agreement { login, capabilities, introduction, frame_limit, client_heartbeat } = match agreement {
        Ok(agreement) => agreement,
        Err(error) => {
            if let Error::Malformed(malformed) = error {
                let (code, why) = malformed.reply();
                client.say(0, Method::close(code, &why));
            }
            tracing::debug!(%address, ?error, "an AMQP login failed");
            stranger.wait(PATIENCE, join(client.farewell(), broker.farewell())).await;
            return None;
        }
    };
    // Only now, so that those who never log in keep nobody out.
    let Some(seat) = shared.seats.take() else {
        broker.say(0, Method::close(code::SUCCESS, "riprap is full"));
        join(refuse(client, address, code::NOT_ALLOWED, NO_SEAT), broker.farewell()).await;
        return None;
    };
    client.outbox.push(broker.frame().ok()?.bytes);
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

/// Answers the client's `connection.open`.
async fn refuse(mut client: Conversation, address: IpAddr, code: u16, why: &str) {
    tracing::warn!(%address, why, "refused an AMQP client");
    client.say(0, Method::close(code, why));
    handshake::await_close_ok(&mut client).await;
    client.farewell().await;
}
