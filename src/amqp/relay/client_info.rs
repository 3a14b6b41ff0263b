//! Who a client is, and what was agreed at its login.

use std::net::IpAddr;
use std::sync::Arc;

use crate::amqp::broker::Login;
use crate::amqp::wire::text;

pub struct ClientInfo {
    /// Never reused.
    pub id: u64,
    pub address: IpAddr,
    /// Its `connection_name`.
    pub name: Option<Box<str>>,
    pub login: Arc<Login>,
    pub capabilities: Capabilities,
    pub frame_limit: usize,
    /// In seconds; 0 is off.
    pub client_heartbeat: u16,
    pub broker_heartbeat: u16,
}

impl ClientInfo {
    /// What a parked message calls the client's consumer with this `tag`.
    pub(super) fn describe(&self, tag: Option<&[u8]>) -> String {
        let name = self.name.as_ref().map(|name| format!("{name} at ")).unwrap_or_default();
        let tag = tag.map(|tag| format!(", consumer tag {}", text(tag))).unwrap_or_default();
        format!("{name}{}{tag}", self.address.to_canonical())
    }
}

/// The notifications that the client supports. riprap always asks the broker for them.
#[derive(Clone, Copy, Debug, Default)]
pub struct Capabilities {
    pub blocked: bool,
    pub cancel: bool,
}
