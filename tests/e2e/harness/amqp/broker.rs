//! A private RabbitMQ node that a test may stop, crash and start again.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, fs, iter};

use nix::sys::signal::Signal;
use serde_json::json;
use tokio::net::TcpStream;
use tokio::sync::OnceCell;
use tokio::time::sleep;

use super::{AMQPValue, DEAD_LETTER_EXCHANGE, Login, Policy};
use crate::harness::process::{read_log, show_on_failure};
use crate::harness::wait::poll;
use crate::harness::{Certificate, Folder, Port, Process, run, wait_until, within_limit};

/// A boot takes 7 s on an idle machine, and over a minute on a busy one.
pub const BOOT_TIMEOUT: Duration = Duration::from_secs(240);

const ERL_FLAGS: &str = "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}";

/// A boot loads every module of these applications. Erlang would search some 90 folders for each in turn, and
/// each look is a switch between threads, which is slow on a busy machine. Loading them together avoids that.
const PRELOAD: &str = r#"-eval 'code:ensure_modules_loaded([
    list_to_atom(filename:basename(File, ".beam"))
    || App <- [compiler, cuttlefish, inets, mnesia, osiris, public_key, ra, rabbit, rabbit_common, ranch, ssl, xmerl],
       Folder <- [code:lib_dir(App)], is_list(Folder), File <- filelib:wildcard("ebin/*.beam", Folder)
])'"#;

/// A second virtual host, whose name needs escaping in a URL.
pub const OTHER_HOST: &str = "shop/eu";
/// A virtual host for the one test that closes all of a host's connections.
pub const DISPOSABLE_HOST: &str = "disposable";
/// A virtual host whose default queue type is quorum, on RabbitMQ 4.
pub const QUORUM_HOST: &str = "quorum";

/// The users of every broker.
#[derive(Clone, Copy, Debug)]
pub enum User {
    App,
    Other,
    /// May read and write everything, but declare only names without a dot: not `orders.dlq`.
    Limited,
    /// May consume, but neither publish nor declare.
    ReadOnly,
    /// May consume and publish, but not declare.
    ReadWrite,
    /// The broker lets it in only over loopback.
    Guest,
}

impl User {
    pub fn name(self) -> &'static str {
        match self {
            Self::App => "app",
            Self::Other => "other",
            Self::Limited => "limited",
            Self::ReadOnly => "read-only",
            Self::ReadWrite => "read-write",
            Self::Guest => "guest",
        }
    }

    pub fn password(self) -> String {
        format!("secret-of-{}", self.name())
    }

    fn may_configure(self) -> &'static str {
        match self {
            Self::App | Self::Other | Self::Guest => ".*",
            Self::Limited => "^[^.]*$",
            Self::ReadOnly | Self::ReadWrite => "^$",
        }
    }

    fn may_write(self) -> &'static str {
        if matches!(self, Self::ReadOnly) { "^$" } else { ".*" }
    }
}

pub struct Broker {
    // These two come first, so that they have ended by the time the folder goes.
    node: Option<Process>,
    port_mapper: Option<Process>,
    folder: Folder,
    ports: Ports,
    /// What its TLS port shows, for 127.0.0.1.
    pub certificate: Certificate,
}

struct Ports {
    plain: Port,
    tls: Port,
    distribution: Port,
    /// The nodes of a cluster find each other through one port mapper.
    mapper: Arc<Port>,
}

impl Broker {
    /// The broker for all tests that do not disturb it.
    pub async fn shared() -> &'static Self {
        static SHARED: OnceCell<Broker> = OnceCell::const_new();
        SHARED.get_or_init(Self::new).await
    }

    /// A shared broker that refuses a global prefetch. RabbitMQ 3.10 has no such setting, so there it is
    /// [`Broker::shared`].
    pub async fn denying_global_qos() -> &'static Self {
        static DENYING: OnceCell<Broker> = OnceCell::const_new();
        let shared = Self::shared().await;
        if shared.major_version().await < 4 {
            return shared;
        }
        DENYING.get_or_init(|| Self::with_settings("deprecated_features.permit.global_qos = false")).await
    }

    /// A broker of the test's own. Each boot takes over 4 s of CPU, so use the shared one where that will do.
    pub async fn new() -> Self {
        Self::with_settings("").await
    }

    /// A broker of the test's own, with more lines in its `rabbitmq.conf`.
    pub async fn with_settings(settings: &str) -> Self {
        let mut broker = Self::configured(Arc::new(Port::reserve()), settings);
        broker.start_port_mapper().await;
        broker.start().await;
        broker
    }

    /// Another node for the cluster of `first`.
    pub(super) async fn joining(first: &Self) -> Self {
        let discovery = format!(
            "cluster_formation.peer_discovery_backend = classic_config\ncluster_formation.classic_config.nodes.1 = {}",
            first.name()
        );
        let mut broker = Self::configured(first.ports.mapper.clone(), &discovery);
        let cookie = |node: &Self| node.folder.path().join(".erlang.cookie");
        fs::copy(cookie(first), cookie(&broker)).unwrap();
        broker.start().await;
        broker
    }

    fn configured(mapper: Arc<Port>, settings: &str) -> Self {
        let broker = Self {
            node: None,
            port_mapper: None,
            folder: Folder::new(),
            ports: Ports { plain: Port::reserve(), tls: Port::reserve(), distribution: Port::reserve(), mapper },
            certificate: Certificate::new("127.0.0.1"),
        };
        broker.configure(settings);
        broker
    }

    /// Its Erlang node name.
    pub(super) fn name(&self) -> String {
        format!("n{}@localhost", self.address().port())
    }

    pub fn address(&self) -> SocketAddr {
        self.ports.plain.address()
    }

    pub fn tls_address(&self) -> SocketAddr {
        self.ports.tls.address()
    }

    /// [`User::App`], straight to the broker.
    pub fn login(&self) -> Login {
        Login::new(self.address())
    }

    /// 3 or 4.
    pub async fn major_version(&self) -> u32 {
        let client = self.login().client().await;
        let version = client.greeting.server_properties.inner().get("version").cloned();
        client.close().await;
        let Some(AMQPValue::LongString(version)) = version else { panic!("the version is {version:?}") };
        version.to_string().split('.').next().unwrap().parse().unwrap()
    }

    pub fn log(&self) -> String {
        read_log(&self.log_path())
    }

    /// Starts a stopped broker, and waits until it takes logins.
    pub async fn start(&mut self) {
        assert!(self.node.is_none(), "the broker is already running");
        let mut command = self.command(rabbit_bin().join("rabbitmq-server"));
        command.env("ERL_AFLAGS", format!("{ERL_FLAGS} {PRELOAD}"));
        let mut node = Process::spawn(&mut command, &self.log_path(), Signal::SIGKILL);
        let began = Instant::now();
        while !self.is_serving().await {
            assert_eq!(node.status(), None, "RabbitMQ did not start");
            assert!(began.elapsed() < BOOT_TIMEOUT, "RabbitMQ is still starting");
            sleep(Duration::from_millis(50)).await;
        }
        self.node = Some(node);
    }

    /// A clean shutdown, which the broker announces to its clients.
    pub async fn stop(&mut self) {
        self.end(Signal::SIGTERM).await;
    }

    pub async fn crash(&mut self) {
        self.end(Signal::SIGKILL).await;
    }

    /// Runs `rabbitmqctl`, which takes a second of CPU.
    pub async fn control(&self, arguments: &[&str]) -> String {
        // It is an Erlang node too, and would otherwise pick a port of its own.
        let port = Port::reserve();
        let number = port.address().port().to_string();
        run(self
            .command(rabbit_bin().join("rabbitmqctl"))
            .env("RABBITMQ_CTL_DIST_PORT_MIN", &number)
            .env("RABBITMQ_CTL_DIST_PORT_MAX", &number)
            .args(arguments))
        .await
    }

    async fn end(&mut self, signal: Signal) {
        let mut node = self.node.take().expect("a running broker");
        node.signal(signal);
        within_limit(BOOT_TIMEOUT, "RabbitMQ to exit", poll(async || node.status())).await;
    }

    async fn is_serving(&self) -> bool {
        listens(self.tls_address()).await && listens(self.address()).await && self.login().attempt().await.is_ok()
    }

    /// Left to itself, Erlang starts one that outlives it and that the whole machine shares.
    async fn start_port_mapper(&mut self) {
        let address = self.ports.mapper.address();
        let mut command = self.command("epmd".into());
        command.args(["-address", "127.0.0.1", "-port", &address.port().to_string()]);
        self.port_mapper = Some(Process::spawn(&mut command, &self.log_path(), Signal::SIGKILL));
        wait_until("epmd to listen", async || listens(address).await).await;
    }

    fn configure(&self, settings: &str) {
        let write = |name, contents: &str| self.folder.write(name, contents).display().to_string();
        let file = format!(
            "listeners.tcp.1 = {}
listeners.ssl.1 = {}
ssl_options.cacertfile = {}
ssl_options.certfile = {}
ssl_options.keyfile = {}
load_definitions = {}
max_message_size = 134217728
log.console = true
log.file = false
{settings}
",
            self.address(),
            self.tls_address(),
            write("ca.crt", &self.certificate.ca_pem),
            write("server.crt", &self.certificate.cert_pem),
            write("server.key", &self.certificate.key_pem),
            write("definitions.json", &definitions()),
        );
        write("rabbitmq.conf", &file);
        write("plugins", "[].");
    }

    fn command(&self, program: PathBuf) -> Command {
        let home = self.folder.path();
        let number = |port: &Port| port.address().port().to_string();
        // A build from conda keeps its own Erlang in the same folder.
        let inherited = env::var_os("PATH").unwrap_or_default();
        let path = iter::once(rabbit_bin()).chain(env::split_paths(&inherited));
        let mut command = Command::new(program);
        command
            .current_dir(home)
            .env_clear()
            .env("PATH", env::join_paths(path).unwrap())
            .env("HOME", home)
            .env("LANG", "C.UTF-8")
            .env("ERL_EPMD_ADDRESS", "127.0.0.1")
            .env("ERL_EPMD_PORT", number(&self.ports.mapper))
            .env("ERL_AFLAGS", ERL_FLAGS)
            .env("RABBITMQ_NODENAME", self.name())
            .env("RABBITMQ_DIST_PORT", number(&self.ports.distribution))
            .env("RABBITMQ_MNESIA_BASE", home.join("data"))
            .env("RABBITMQ_LOG_BASE", home)
            .env("RABBITMQ_PID_FILE", home.join("pid"))
            .env("RABBITMQ_CONFIG_FILE", home.join("rabbitmq.conf"))
            .env("RABBITMQ_ADVANCED_CONFIG_FILE", home.join("advanced.config"))
            .env("RABBITMQ_CONF_ENV_FILE", home.join("rabbitmq-env.conf"))
            .env("RABBITMQ_ENABLED_PLUGINS_FILE", home.join("plugins"))
            // The script then becomes the node instead of its parent, so a signal reaches the node.
            .env("RABBITMQ_ALLOW_INPUT", "1")
            // Schedulers that spin while they wait would starve the other tests.
            .env("RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS", "-noinput +B +sbwt none +sbwtdcpu none +sbwtdio none +stbt u");
        command
    }

    fn log_path(&self) -> PathBuf {
        self.folder.path().join("output")
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        show_on_failure(&format!("RabbitMQ at {}", self.address()), &self.log_path());
    }
}

impl From<&Broker> for SocketAddr {
    fn from(broker: &Broker) -> Self {
        broker.address()
    }
}

/// `RABBIT_BIN`, or else Debian's folder: its scripts on the path insist on the system's node.
fn rabbit_bin() -> PathBuf {
    let bin = PathBuf::from(env::var_os("RABBIT_BIN").unwrap_or("/usr/lib/rabbitmq/bin".into()));
    assert!(
        bin.join("rabbitmq-server").exists(),
        "{bin:?} holds no rabbitmq-server: run scripts/test, or set RABBIT_BIN"
    );
    std::path::absolute(bin).unwrap()
}

async fn listens(address: SocketAddr) -> bool {
    TcpStream::connect(address).await.is_ok()
}

fn definitions() -> String {
    let users = [User::App, User::Other, User::Limited, User::ReadOnly, User::ReadWrite, User::Guest];
    let (hosts, with_policies) = (["/", OTHER_HOST, DISPOSABLE_HOST, QUORUM_HOST], ["/", QUORUM_HOST]);
    let virtual_host = |name| match name {
        QUORUM_HOST => json!({"name": name, "metadata": {"default_queue_type": "quorum"}}),
        _ => json!({"name": name}),
    };
    let dead_letters = |host| {
        json!({
            "vhost": host, "name": DEAD_LETTER_EXCHANGE, "type": "direct",
            "durable": true, "auto_delete": false, "internal": false, "arguments": {},
        })
    };
    let account = |user: User| json!({"name": user.name(), "password": user.password(), "tags": ""});
    let grant = |user: User, host| {
        json!({
            "user": user.name(), "vhost": host,
            "configure": user.may_configure(), "write": user.may_write(), "read": ".*",
        })
    };
    json!({
        "users": users.map(account),
        "vhosts": hosts.map(virtual_host),
        "exchanges": with_policies.map(dead_letters),
        "policies": with_policies.map(|host| Policy::ALL.map(|policy| policy.definition(host))).concat(),
        "permissions": hosts.map(|host| users.map(|user| grant(user, host))).concat(),
    })
    .to_string()
}
