//! `[amqp]`: the listener, the brokers and the limits on what riprap holds.

mod queue;
mod tier;

use std::net::SocketAddr;

pub use queue::{AutomaticReplay, OnReject, QueueRule, Retries};
pub use tier::Tier;

use super::read::Section;
use super::values::{ensure_servers, ensure_tcp};
use super::{Address, ByteSize, ListenerTls, Ranges, ServerTls, Timeout, TlsMode};

#[derive(Clone, Debug)]
pub struct Amqp {
    pub listen: SocketAddr,
    /// The load balancers, whose connections begin with a PROXY header.
    pub proxy_protocol_from: Ranges,
    pub servers: Vec<Address>,
    pub outage_timeout: Timeout,
    pub max_clients: usize,
    /// Users who may reach a broker on riprap's host only from that host.
    pub loopback_users: Vec<String>,
    pub max_memory: ByteSize,
    pub max_hold: Timeout,
    /// For queues that no rule matches.
    pub retries: Retries,
    pub tls: ListenerTls,
    pub server_tls: ServerTls,
    pub queues: Vec<QueueRule>,
}

impl Amqp {
    pub(super) fn read(section: &mut Section, dependencies: &[&str]) -> Self {
        let amqp = Self {
            listen: section.or("listen", ([127, 0, 0, 1], 5673).into()),
            proxy_protocol_from: section.or("proxy_protocol_from", Ranges::default()),
            servers: section.or("servers", vec![SocketAddr::from(([127, 0, 0, 1], 5672)).into()]),
            outage_timeout: section.or("outage_timeout", Timeout::from_secs(60)),
            max_clients: section.or("max_clients", 10_000),
            loopback_users: section.or("loopback_users", vec!["guest".to_owned()]),
            max_memory: section.or("max_memory", ByteSize(256 << 20)),
            max_hold: section.or("max_hold", Timeout::from_secs(20 * 60)),
            retries: Retries::read(section, &Retries::default()),
            tls: section.section("tls", ListenerTls::read_implicit),
            server_tls: section.section("server_tls", read_server_tls),
            queues: Vec::new(),
        };
        ensure_tcp(section, "servers", &amqp.servers);
        ensure_servers(section, &amqp.servers, &amqp.listen.into());
        let queues = section.repeated("queues", |rule| QueueRule::read(rule, &amqp.retries, dependencies));
        Self { queues, ..amqp }
    }

    /// Both schedules, and each that a rule changes, as lines for a person.
    pub fn schedules(&self) -> Vec<String> {
        let tiers = |retries: &Retries| [("patient", retries.patient), ("quick", retries.quick)];
        let base = tiers(&self.retries);
        let mut lines = Vec::from(base.map(|(name, tier)| format!("amqp.{name}: {tier}")));
        for (index, rule) in self.queues.iter().enumerate() {
            let own = tiers(&rule.retries).into_iter().filter(|it| !base.contains(it));
            lines.extend(own.map(|(name, tier)| format!("amqp.queues[{index}].{name}: {tier}")));
        }
        lines
    }
}

impl Default for Amqp {
    fn default() -> Self {
        Section::defaults(|section| Self::read(section, &[]))
    }
}

fn read_server_tls(section: &mut Section) -> ServerTls {
    let tls = ServerTls::read(section, TlsMode::Disable);
    section.ensure(
        tls.mode != TlsMode::Prefer,
        "mode",
        r#"AMQP cannot negotiate TLS; write "disable", "require", "verify-ca" or "verify-full""#,
    );
    tls
}
