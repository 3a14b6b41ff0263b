//! Logs a new client in, or refuses it: TLS, protocol header, broker connection and permit.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use fastrand::Rng;
use futures_util::future::join;
use tokio::time::sleep;

use super::GatewayState;
use super::driver::Driver;
use super::handshake::{self, Negotiated};
use super::loopback;
use super::reconnect::LOGIN_TIMEOUT;
use crate::amqp::broker::{Error, FrameStream, KEEPALIVE};
use crate::amqp::relay::{ClientInfo, Relay};
use crate::amqp::resume::{BACKOFF, Handshake};
use crate::amqp::wire::{Method, PROTOCOL_HEADER, code};
use crate::health::Problem;
use crate::net::{self, ClientAddress, PendingLogin, Socket, Stream, proxy};

/// How long a new client waits for a broker. Few clients would wait longer.
const MAX_WAIT: Duration = Duration::from_secs(10);
/// Some older libraries ask for 0-9 and speak 0-9-1, which RabbitMQ allows.
const OLD_PROTOCOL_HEADER: &[u8; 8] = b"AMQP\x01\x01\x00\x09";
const TOO_MANY_CLIENTS: &str = "NOT_ALLOWED - riprap has as many clients as amqp.max_clients allows; try again later";
const NO_DESCRIPTORS: &str = "NOT_ALLOWED - riprap has as many clients as its file descriptors allow; try again later";

pub(super) async fn log_in(
    gateway: &Arc<GatewayState>,
    mut socket: Socket,
    peer: ClientAddress,
    pending: PendingLogin,
) -> Option<Box<Driver>> {
    let balancers = gateway.balancers.lock().clone();
    let identified = pending.wait(LOGIN_TIMEOUT, proxy::identify(&mut socket, peer, &balancers)).await?.ok()?;
    let identified = identified.map_err(|refusal| refusal.message(peer, "amqp"));
    // Logged now, because what follows a bad header may be neither TLS nor AMQP.
    let identified = identified.inspect_err(|why| tracing::warn!(address = %peer, why, "refused an AMQP connection"));
    let address = *identified.as_ref().unwrap_or(&peer);
    let (mut client, header) = pending.wait(LOGIN_TIMEOUT, accept(gateway, socket, address)).await??;
    if ![PROTOCOL_HEADER, OLD_PROTOCOL_HEADER].contains(&&header) {
        client.output.push(PROTOCOL_HEADER);
        pending.wait(LOGIN_TIMEOUT, client.close()).await;
        return None;
    }
    let broker = match (identified, pending.has_room, gateway.permits.is_full()) {
        (Err(why), ..) => Err((code::NOT_ALLOWED, format!("NOT_ALLOWED - {why}"))),
        (_, false, _) => Err((code::NOT_ALLOWED, NO_DESCRIPTORS.to_owned())),
        (.., true) => Err((code::NOT_ALLOWED, TOO_MANY_CLIENTS.to_owned())),
        _ => (await_broker(gateway).await)
            .map_err(|error| (code::CONNECTION_FORCED, format!("CONNECTION_FORCED - riprap: {error}"))),
    };
    let mut broker = match broker {
        Ok(broker) => broker,
        Err((code, why)) => {
            pending.wait(LOGIN_TIMEOUT, handshake::act_as_broker(&mut client)).await?.ok()?;
            pending.wait(LOGIN_TIMEOUT, refuse(gateway, client, address, code, &why)).await;
            return None;
        }
    };
    let looks_local = loopback::looks_local(address.host(), &broker);
    let check = |login: &_| if looks_local { gateway.loopback_users.check(login, address.host()) } else { Ok(()) };
    let agreed = pending.wait(LOGIN_TIMEOUT, handshake::relay(&mut client, &mut broker, check)).await?;
    let Negotiated { name, login, capabilities, reconnect, frame_limit, client_heartbeat } = match agreed {
        Ok(agreed) => agreed,
        Err(error) => {
            if let Error::Malformed(malformed) = error {
                let (code, why) = malformed.reply();
                client.send(0, Method::close(code, &why));
            }
            tracing::debug!(%address, ?error, "an AMQP login failed");
            pending.wait(LOGIN_TIMEOUT, join(client.close(), broker.close())).await;
            return None;
        }
    };
    // Taken only now, so that clients that never log in use no permit.
    let Some(permit) = gateway.permits.try_acquire() else {
        broker.send(0, Method::close(code::SUCCESS, "riprap is full"));
        join(refuse(gateway, client, address, code::NOT_ALLOWED, TOO_MANY_CLIENTS), broker.close()).await;
        return None;
    };
    client.output.push(broker.frame().ok()?.bytes);
    let handshake = Handshake {
        channel_max: reconnect.tuning.channel_max,
        frame_limit,
        heartbeat: reconnect.tuning.heartbeat,
        lacks_cancel_notify: !capabilities.cancel,
        temporaries: gateway.temporaries.in_vhost(&login.vhost),
    };
    let info = ClientInfo {
        id: gateway.next_id.fetch_add(1, Relaxed),
        address: address.host(),
        name,
        login: Arc::new(login),
        capabilities,
        frame_limit,
        client_heartbeat,
        broker_heartbeat: reconnect.tuning.heartbeat,
    };
    let registration = gateway.registry.register(address).await;
    let mut relay =
        Relay::new(info, gateway.control.borrow().clone(), gateway.shared.clone(), Rng::new(), Instant::now());
    relay.upstream().set_handshake(handshake);
    Some(Driver::new(relay, client, broker, reconnect, gateway.clone(), permit, registration))
}

/// Retries until [`MAX_WAIT`] has passed, or the outage has lasted `outage_timeout`.
async fn await_broker(gateway: &GatewayState) -> Result<FrameStream, Error> {
    let (began, mut rng, mut failures) = (Instant::now(), Rng::new(), 0);
    loop {
        let error = match gateway.dial().await {
            Ok(broker) => return Ok(broker),
            Err(error) => error,
        };
        let pause = BACKOFF.pause(failures, &mut rng);
        let opens_at = gateway.shared.monitor.state().breaker.opens_at(gateway.control.borrow().outage_timeout);
        if opens_at.into_iter().chain([began + MAX_WAIT]).any(|end| end <= Instant::now() + pause) {
            return Err(error);
        }
        sleep(pause).await;
        failures += 1;
    }
}

async fn accept(gateway: &GatewayState, socket: Socket, address: ClientAddress) -> Option<(FrameStream, [u8; 8])> {
    net::tune_for_stalls(&socket, KEEPALIVE).ok()?;
    let acceptor = gateway.acceptor.lock().clone();
    let stream = match acceptor {
        None => Stream::Plain(socket),
        Some(acceptor) => {
            let failed = |error: &_| tracing::debug!(%address, %error, "an AMQP client's TLS failed");
            Stream::tls(acceptor.accept(socket).await.inspect_err(failed).ok()?)
        }
    };
    let mut client = FrameStream::new(stream);
    let header = client.protocol_header().await.ok()?;
    Some((client, header))
}

/// Replies to `connection.open` with a close.
async fn refuse(gateway: &GatewayState, mut client: FrameStream, address: ClientAddress, code: u16, why: &str) {
    tracing::warn!(%address, why, "refused an AMQP client");
    if code == code::NOT_ALLOWED {
        gateway.shared.health.problems.note(Problem::AmqpClientRefused, why, Instant::now());
    }
    client.send(0, Method::close(code, why));
    handshake::await_close_ok(&mut client).await;
    client.close().await;
}
