//! The credentials and virtual host with which a connection was opened, kept to open others.

use zeroize::Zeroizing;

use crate::amqp::wire::{Table, Value};

#[derive(Clone, Default)]
pub struct Login {
    pub mechanism: Vec<u8>,
    /// The answer to `connection.start`, then to each challenge.
    pub responses: Vec<Zeroizing<Vec<u8>>>,
    pub vhost: Vec<u8>,
}

impl Login {
    pub fn plain(user: &[u8], password: &[u8], vhost: &[u8]) -> Self {
        Self {
            mechanism: b"PLAIN".to_vec(),
            responses: vec![[b"\0", user, b"\0", password].concat().into()],
            vhost: vhost.to_vec(),
        }
    }

    /// The user's name, where the mechanism shows it.
    pub fn user(&self) -> Option<&[u8]> {
        let response = self.responses.first()?;
        match self.mechanism.as_slice() {
            b"PLAIN" => response.split(|&byte| byte == 0).nth(1),
            b"AMQPLAIN" => Table(response).get("LOGIN").and_then(Value::as_string),
            _ => None,
        }
    }

    /// The login after `connection.update-secret`, with which a client renews its token.
    pub fn with_secret(&self, secret: &[u8]) -> Self {
        Self::plain(self.user().unwrap_or_default(), secret, &self.vhost)
    }
}
