//! Relays the handshake step by step, so that the client sees the real broker's version, limits and errors, and riprap
//! learns how to log in again.

use std::time::Duration;

use super::reconnect::Reconnect;
use crate::amqp::broker::{Error, FrameStream, Login, Tuning};
use crate::amqp::relay::Capabilities;
use crate::amqp::wire::{Malformed, Method, Table, TableBuf, Value, frame, text};

const CAPABILITIES: &str = "capabilities";
const BLOCKED: &str = "connection.blocked";
const CANCEL: &str = "consumer_cancel_notify";
const FAILURE_CLOSE: &str = "authentication_failure_close";
/// More than any SASL mechanism needs.
const MAX_RESPONSES: usize = 8;
const MAX_CONNECTION_NAME: usize = 100;
const CLOSE_OK_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Negotiated {
    pub name: Option<Box<str>>,
    pub login: Login,
    pub capabilities: Capabilities,
    pub reconnect: Reconnect,
    pub frame_limit: usize,
    pub client_heartbeat: u16,
}

/// Relays from the broker's `connection.start` up to, but not including, its `open-ok`. A refusal is forwarded.
/// `check` may refuse the credentials before the broker sees them.
pub(super) async fn relay(
    client: &mut FrameStream,
    broker: &mut FrameStream,
    check: impl Fn(&Login) -> Result<(), Error>,
) -> Result<Negotiated, Error> {
    let mut agreed = Negotiated::default();
    loop {
        if matches!(broker.method()?, Method::OpenOk { .. }) && agreed.frame_limit != 0 {
            return Ok(agreed);
        }
        client.output.push(broker.frame()?.bytes);
        match broker.method()? {
            Method::Start { .. } => {
                let start_ok = client.next_method().await?;
                let wants_reason =
                    matches!(start_ok, Method::StartOk { properties, .. } if has(properties, FAILURE_CLOSE));
                let outcome = agreed.start(start_ok, broker, &check);
                if let (Err(Error::Refused { code, text }), true) = (&outcome, wants_reason) {
                    client.send(0, Method::close(*code, text));
                    await_close_ok(client).await;
                }
                outcome?;
            }
            Method::Secure { .. } => agreed.secure(client.next_method().await?, broker)?,
            Method::Tune { heartbeat, .. } => {
                agreed.tune(client.next_method().await?, heartbeat, broker)?;
                let open @ Method::Open { vhost, .. } = client.next_method().await? else {
                    return Err(Malformed::Expected("connection.open").into());
                };
                agreed.login.vhost = vhost.to_vec();
                broker.send(0, open);
            }
            Method::Close { code, text: why, .. } => {
                let text = text(why).into_owned();
                broker.send(0, Method::CloseOk);
                await_close_ok(client).await;
                return Err(Error::Refused { code, text });
            }
            _ => return Err(Malformed::Expected("the broker to go on with the handshake").into()),
        }
        broker.advance().await?;
    }
}

impl Negotiated {
    fn start(
        &mut self,
        reply: Method<'_>,
        broker: &mut FrameStream,
        check: impl Fn(&Login) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let Method::StartOk { properties, mechanism, response, locale } = reply else {
            return Err(Malformed::Expected("connection.start-ok").into());
        };
        properties.check_depth()?;
        self.capabilities = Capabilities { blocked: has(properties, BLOCKED), cancel: has(properties, CANCEL) };
        self.name = connection_name(properties);
        self.login.mechanism = mechanism.to_vec();
        self.login.responses.push(response.to_vec().into());
        check(&self.login)?;

        let properties = with_capabilities(properties, &[BLOCKED, CANCEL])?;
        // Without this, a login refused on reconnect would look like a lost socket.
        self.reconnect.properties = with_capabilities(properties.as_table(), &[FAILURE_CLOSE])?;
        broker.send(0, Method::StartOk { properties: properties.as_table(), mechanism, response, locale });
        Ok(())
    }

    fn secure(&mut self, reply: Method<'_>, broker: &mut FrameStream) -> Result<(), Malformed> {
        match reply {
            Method::SecureOk { response } if self.login.responses.len() < MAX_RESPONSES => {
                self.login.responses.push(response.to_vec().into());
                broker.send(0, reply);
                Ok(())
            }
            _ => Err(Malformed::Expected("a last connection.secure-ok")),
        }
    }

    fn tune(&mut self, reply: Method<'_>, offered: u16, broker: &mut FrameStream) -> Result<(), Malformed> {
        let Method::TuneOk { channel_max, frame_max, heartbeat } = reply else {
            return Err(Malformed::Expected("connection.tune-ok"));
        };
        self.frame_limit = frame::limit(frame_max);
        self.client_heartbeat = heartbeat;
        // The client may be unable to send heartbeats, but riprap can.
        let heartbeat = if heartbeat == 0 { offered } else { heartbeat };
        self.reconnect.tuning = Tuning { channel_max, frame_max, heartbeat };
        broker.send(0, Method::TuneOk { channel_max, frame_max, heartbeat });
        Ok(())
    }
}

/// A name that is a URL may hold a password.
fn connection_name(properties: Table<'_>) -> Option<Box<str>> {
    let name = text(properties.get("connection_name")?.as_string()?);
    let start = name.chars().filter(|it| !it.is_control()).take(MAX_CONNECTION_NAME);
    (!name.is_empty() && !name.contains("://")).then(|| start.collect())
}

fn capabilities(properties: Table<'_>) -> Table<'_> {
    properties.get(CAPABILITIES).and_then(Value::as_table).unwrap_or_default()
}

fn has(properties: Table<'_>, capability: &str) -> bool {
    capabilities(properties).get(capability).is_some_and(Value::is_true)
}

fn with_capabilities(properties: Table<'_>, more: &[&str]) -> Result<TableBuf, Malformed> {
    let mut capabilities = capabilities(properties).without(more)?;
    more.iter().for_each(|capability| capabilities.push(capability, Value::TRUE));
    let mut properties = properties.without(&[CAPABILITIES])?;
    properties.push(CAPABILITIES, capabilities.as_table().into());
    Ok(properties)
}

/// Acts as the broker up to `connection.open`, after which every client library shows a close's reason.
pub(super) async fn act_as_broker(client: &mut FrameStream) -> Result<(), Error> {
    let properties = [("product", Value::string(b"riprap")), (CAPABILITIES, Table::default().into())];
    let (properties, mechanisms, locales) = (TableBuf::from_iter(properties), b"PLAIN AMQPLAIN", b"en_US");
    client.send(0, Method::Start { major: 0, minor: 9, properties: properties.as_table(), mechanisms, locales });
    client.advance().await?;
    client.send(0, Method::Tune { channel_max: 2047, frame_max: frame::DEFAULT_MAX as u32, heartbeat: 0 });
    client.advance().await?;
    client.advance().await
}

/// If the socket closes at once, a client may report that and not the close's reason.
pub(super) async fn await_close_ok(client: &mut FrameStream) {
    let _ = tokio::time::timeout(CLOSE_OK_TIMEOUT, client.advance()).await;
}
