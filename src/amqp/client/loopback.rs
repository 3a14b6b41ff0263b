//! RabbitMQ's `loopback_users` rule, which a broker on riprap's host cannot apply: to it, every client is local.

use std::net::IpAddr;

use parking_lot::Mutex;

use crate::amqp::broker::{Error, FrameStream, Login};
use crate::amqp::wire::{code, text};

#[derive(Default)]
pub struct LoopbackUsers(Mutex<Vec<String>>);

/// Whether the broker would take a client on another host for a local one.
pub fn looks_local(client: IpAddr, broker: &FrameStream) -> bool {
    let is_loopback = |address: IpAddr| address.to_canonical().is_loopback();
    !is_loopback(client) && broker.local_address().ok().is_none_or(|local| is_loopback(local.ip()))
}

impl LoopbackUsers {
    pub fn replace(&self, users: Vec<String>) {
        *self.0.lock() = users;
    }

    /// Refuses a listed user in the broker's words, and also a login whose user riprap cannot tell.
    pub fn check(&self, login: &Login, client: IpAddr) -> Result<(), Error> {
        let user = match login.mechanism.as_slice() {
            // The default of RabbitMQ's `anonymous_login_user`.
            b"ANONYMOUS" => Some(&b"guest"[..]),
            b"RABBIT-CR-DEMO" => login.responses.first().map(|response| response.as_slice()),
            _ => login.user(),
        };
        if !self.0.lock().iter().any(|listed| user.is_none_or(|user| user == listed.as_bytes())) {
            return Ok(());
        }
        let (user, mechanism) = (user.map(text), text(&login.mechanism));
        tracing::warn!(address = %client, ?user, "refused an AMQP client on another host, because of amqp.loopback_users");
        let text = format!(
            "ACCESS_REFUSED - Login was refused using authentication mechanism {mechanism}. For details see riprap's log."
        );
        Err(Error::Refused { code: code::ACCESS_REFUSED, text })
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use tokio::net::{TcpListener, TcpStream};

    use super::*;
    use crate::amqp::client::handshake;
    use crate::amqp::wire::{Method, Table, TableBuf, Value};
    use crate::net::Stream;

    /// Only ever passed as a client's address. Nothing is sent to it.
    const REMOTE: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));

    async fn pair() -> (FrameStream, FrameStream) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let near = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let (far, _) = listener.accept().await.unwrap();
        (FrameStream::new(Stream::Plain(near.into())), FrameStream::new(Stream::Plain(far.into())))
    }

    #[tokio::test]
    async fn only_a_client_on_another_host_is_disguised() {
        let (broker, _far) = pair().await;
        assert!(looks_local(REMOTE, &broker));
        for local in ["127.0.0.2", "::1", "::ffff:127.0.0.1"] {
            assert!(!looks_local(local.parse().unwrap(), &broker), "{local}");
        }
    }

    #[test]
    fn a_listed_user_is_refused_under_every_mechanism() {
        let amqplain = |user: &[u8]| TableBuf::from_iter([("LOGIN", Value::string(user))]).as_table().0.to_vec();
        for (mechanism, response, is_refused) in [
            ("PLAIN", b"\0guest\0guest".to_vec(), true),
            ("PLAIN", b"\0app\0guest".to_vec(), false),
            ("AMQPLAIN", amqplain(b"guest"), true),
            ("AMQPLAIN", amqplain(b"app"), false),
            ("RABBIT-CR-DEMO", b"guest".to_vec(), true),
            ("ANONYMOUS", Vec::new(), true),
            ("UNKNOWN", b"app".to_vec(), true),
        ] {
            let login = Login { mechanism: mechanism.into(), responses: vec![response.into()], vhost: Vec::new() };
            let users = LoopbackUsers::default();
            assert!(users.check(&login, REMOTE).is_ok(), "{mechanism}");
            users.replace(crate::config::Amqp::default().loopback_users);
            assert_eq!(users.check(&login, REMOTE).is_err(), is_refused, "{mechanism}");
        }
    }

    #[tokio::test]
    async fn a_refused_client_is_told_403_and_its_password_does_not_reach_the_broker() {
        let ((mut client, mut to_client), (mut to_broker, mut broker)) = (pair().await, pair().await);
        broker.send(0, Method::Start { major: 0, minor: 9, properties: Table(&[]), mechanisms: b"", locales: b"" });
        broker.flush().await.unwrap();
        to_broker.advance().await.unwrap();
        let capabilities = TableBuf::from_iter([("authentication_failure_close", Value::TRUE)]);
        let properties = TableBuf::from_iter([("capabilities", capabilities.as_table().into())]);
        let (properties, response) = (properties.as_table(), b"\0guest\0guest");
        client.send(0, Method::StartOk { properties, mechanism: b"PLAIN", response, locale: b"" });
        client.send(0, Method::CloseOk);
        client.flush().await.unwrap();

        let users = LoopbackUsers(vec!["guest".to_owned()].into());
        assert!(handshake::relay(&mut to_client, &mut to_broker, |login| users.check(login, REMOTE)).await.is_err());
        to_client.flush().await.unwrap();
        assert!(matches!(client.next_method().await, Ok(Method::Start { .. })));
        assert!(matches!(client.next_method().await, Ok(Method::Close { code: 403, .. })));
        to_broker.flush().await.unwrap();
        drop(to_broker);
        assert!(broker.advance().await.is_err());
    }
}
