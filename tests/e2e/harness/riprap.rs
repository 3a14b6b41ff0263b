//! The real `riprap` binary, and what it shows of itself: log, metrics and memory.

use std::fs;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use nix::sys::signal::Signal;
use rlimit::Resource;
use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::sleep;
use toml::Table;

use super::process::{read_log, show_on_failure};
use super::procfs::{connections, kilobytes};
use super::{Database, Folder, Port, Process, eventually, wait_until, within};

/// riprap checks some deadlines on a tick of 50 ms, and adds jitter to its pauses.
const TIMER_SLACK: Duration = Duration::from_millis(100);

pub struct Riprap {
    /// Where it serves clients: of Postgres, unless it was started with [`Riprap::amqp`].
    pub address: SocketAddr,
    pub admin: SocketAddr,
    pub process: Process,
    service: &'static str,
    servers: Vec<SocketAddr>,
    settings: String,
    log: Log,
}

impl Riprap {
    /// Runs riprap in front of `server`: a `&Database`, a `&Relay` or an address.
    /// `settings` continues the table `[postgres]`, and may open others.
    pub async fn start(server: impl Into<SocketAddr>, settings: &str) -> Self {
        Self::cluster(&[server.into()], settings).await
    }

    pub async fn cluster(servers: &[SocketAddr], settings: &str) -> Self {
        Self::serving("postgres", servers, settings).await
    }

    /// Runs riprap in front of a broker. `settings` continues the table `[amqp]`.
    pub async fn amqp(broker: impl Into<SocketAddr>, settings: &str) -> Self {
        Self::serving("amqp", &[broker.into()], settings).await
    }

    /// Runs riprap with no client port. `settings` continues the table `[admin]`.
    pub async fn without_gateway(settings: &str) -> Self {
        Self::serving("admin", &[], settings).await
    }

    async fn serving(service: &'static str, servers: &[SocketAddr], settings: &str) -> Self {
        Self::launch(&[], with_defaults(service, servers, settings), service, servers, settings).await
    }

    /// Runs another riprap with this one's settings file, and waits until it has taken over.
    pub async fn successor(&self) -> Self {
        let file = fs::read_to_string(self.log.0.path().join("proxy.toml")).unwrap();
        let successor = Self::launch(&["--takeover"], file, self.service, &self.servers, &self.settings).await;
        successor.wait_for_log(&["took over"]).await;
        successor
    }

    async fn launch(
        flags: &[&str],
        file: String,
        service: &'static str,
        servers: &[SocketAddr],
        settings: &str,
    ) -> Self {
        let log = Log(Folder::new());
        let file = log.0.write("proxy.toml", file);
        let mut command = Command::new(env!("CARGO_BIN_EXE_riprap"));
        command.args(["run", "--config"]).arg(file).args(flags).env_remove("RUST_LOG");
        let mut process = Process::spawn(&mut command, &log.path(), Signal::SIGKILL);
        let mut listening = async |service: &str| {
            eventually("riprap to listen", async || {
                assert_eq!(process.status(), None, "riprap did not start");
                let mut lines = log.lines().into_iter();
                let line = lines.find(|line| line["message"] == "listening" && line["service"] == service)?;
                let address: SocketAddr = line["address"].as_str()?.parse().ok()?;
                Some(SocketAddr::from(([127, 0, 0, 1], address.port())))
            })
            .await
        };
        let (address, admin) = (listening(service).await, listening("admin").await);
        Self { address, admin, process, service, servers: servers.into(), settings: settings.into(), log }
    }

    /// The `[admin]` of the replica at `own`. It lists them all, as one name for all would.
    pub fn among(own: &Port, all: &[Port]) -> String {
        let peers = Value::from_iter(all.iter().map(|port| port.address().to_string()));
        format!("[admin]\nlisten = '{}'\npeers = {peers}\n", own.address())
    }

    /// Replaces the settings that it was started with, for the next reload.
    pub fn rewrite(&self, settings: &str) {
        self.log.0.write("proxy.toml", with_defaults(self.service, &self.servers, settings));
    }

    /// A reload that must succeed.
    pub async fn reload(&self, settings: &str) -> Value {
        self.rewrite(settings);
        self.command("/reload").await
    }

    /// Runs `work` with `line` added to the settings that riprap was started with. This keeps a short
    /// timeout away from the logins and connects of a test's setup, which a busy machine makes slow.
    pub async fn with_setting<T>(&self, line: &str, work: impl Future<Output = T>) -> T {
        self.reload(&format!("{line}\n{}", self.settings)).await;
        let outcome = work.await;
        self.reload(&self.settings).await;
        outcome
    }

    /// A POST that must succeed.
    pub async fn command(&self, path: &str) -> Value {
        let (status, body) = self.request("POST", path).await;
        assert_eq!(status, 200, "{body}");
        body.parse().unwrap()
    }

    pub async fn status(&self) -> Value {
        self.get("/status").await.1.parse().unwrap()
    }

    /// Sends SIGTERM, and waits until riprap has logged it.
    pub async fn terminate(&mut self) {
        self.process.signal(Signal::SIGTERM);
        self.wait_for_log(&["stopping"]).await;
    }

    pub async fn exits_cleanly(&mut self) {
        assert_eq!(self.process.exit().await.code(), Some(0));
    }

    pub fn log(&self) -> String {
        read_log(&self.log.path())
    }

    /// The fields of each line of the log.
    pub fn log_lines(&self) -> Vec<Value> {
        self.log.lines()
    }

    /// Waits for a line of the log that holds all of `words`, and returns it.
    pub async fn wait_for_log(&self, words: &[&str]) -> String {
        let matches = |line: &&str| words.iter().all(|word| line.contains(word));
        let what = format!("a log line with {words:?}");
        eventually(&what, async || self.log().lines().find(matches).map(String::from)).await
    }

    /// The status and body of an admin route.
    pub async fn get(&self, path: &str) -> (u16, String) {
        self.request("GET", path).await
    }

    pub async fn request(&self, method: &str, path: &str) -> (u16, String) {
        let mut stream = TcpStream::connect(self.admin).await.unwrap();
        let request = format!("{method} {path} HTTP/1.0\r\nHost: {}\r\nContent-Length: 0\r\n\r\n", self.admin);
        stream.write_all(request.as_bytes()).await.unwrap();
        let mut response = String::new();
        within(path, stream.read_to_string(&mut response)).await.unwrap();
        let (head, body) = response.split_once("\r\n\r\n").unwrap();
        (head.split(' ').nth(1).unwrap().parse().unwrap(), body.to_owned())
    }

    pub async fn metrics(&self) -> Metrics {
        let (status, body) = self.get("/metrics").await;
        assert_eq!(status, 200, "{body}");
        Metrics(body)
    }

    /// Waits until [`Metrics::sum`] gives `expected`.
    pub async fn wait_for_metric(&self, name: &str, labels: &[(&str, &str)], expected: f64) {
        let what = format!("{name}{labels:?} to be {expected}");
        wait_until(&what, async || self.metrics().await.sum(name, labels) == expected).await;
    }

    /// How many lost commits riprap had to call unknown, because `db` is older than Postgres 15 and so cannot prove
    /// that it crashed only once.
    pub async fn unprovable_commits(&self, db: &Database) -> usize {
        let labels = [("outcome", "unknown"), ("reason", "no_evidence")];
        if db.version < 15 { self.metrics().await.sum("riprap_postgres_recoveries_total", &labels) as usize } else { 0 }
    }

    /// Waits until exactly `count` clients are waiting for a server connection.
    pub async fn wait_for_waiters(&self, count: u16) {
        self.wait_for_metric("riprap_postgres_waiters", &[], count.into()).await;
    }

    /// Waits until riprap has done all that it will do with the bytes that it has been sent.
    pub async fn wait_until_idle(&self) {
        self.process.wait_until_idle().await;
    }

    /// Gives a timer that must not fire its chance. Returns once riprap would have acted on a timer of this
    /// length, had it started one for the bytes that it has been sent.
    pub async fn wait_out(&self, timer: Duration) {
        self.wait_until_idle().await;
        sleep(timer + TIMER_SLACK).await;
        self.wait_until_idle().await;
    }

    /// Waits until riprap has chosen to stop reading a socket: it is idle, and yet leaves bytes unread.
    pub async fn wait_for_backpressure(&self) {
        wait_until("riprap to stop reading", async || {
            let before = connections(self.process.pid());
            self.wait_until_idle().await;
            connections(self.process.pid()).iter().any(|after| after.unread > 0 && before.contains(after))
        })
        .await;
    }

    /// How many connections riprap has open to `server`.
    pub fn connections_to(&self, server: impl Into<SocketAddr>) -> usize {
        let port = server.into().port();
        connections(self.process.pid()).iter().filter(|connection| connection.remote_port == port).count()
    }

    /// The events of this kind in the log so far.
    pub fn events(&self, kind: &str) -> Vec<Value> {
        let mut lines = self.log_lines();
        lines.retain(|line| line["event"] == kind);
        lines
    }

    pub async fn wait_for_event(&self, kind: &str) -> Value {
        eventually(&format!("the event {kind}"), async || self.events(kind).pop()).await
    }

    /// Lowers one of its limits, such as that on open files.
    pub fn limit(&self, resource: Resource, most: u64) {
        rlimit::prlimit(self.process.pid().as_raw(), resource, Some((most, most)), None).unwrap();
    }

    /// The most resident memory that it has ever held, in megabytes.
    pub fn peak_rss_mb(&self) -> u64 {
        kilobytes(self.process.pid(), "VmHWM:") / 1024
    }

    /// Its anonymous memory in kilobytes, and its open files.
    pub fn footprint(&self) -> (u64, usize) {
        let pid = self.process.pid();
        (kilobytes(pid, "RssAnon:"), fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count())
    }
}

impl Drop for Riprap {
    fn drop(&mut self) {
        // A task that panics only closes its client's socket, which a test could take for success.
        assert!(std::thread::panicking() || !self.log().contains("panicked at"), "riprap panicked");
    }
}

/// A scrape in Prometheus's text format.
#[derive(Debug)]
pub struct Metrics(pub String);

impl Metrics {
    /// The sum of the series called `name` that have all of `labels`.
    pub fn sum(&self, name: &str, labels: &[(&str, &str)]) -> f64 {
        let labelled = |series: &str| labels.iter().all(|(key, value)| series.contains(&format!("{key}=\"{value}\"")));
        self.0
            .lines()
            .filter_map(|line| line.rsplit_once(' '))
            .filter(|(series, _)| series.split('{').next() == Some(name) && labelled(series))
            .map(|(_, value)| value.parse::<f64>().unwrap())
            .sum()
    }
}

struct Log(Folder);

impl Log {
    fn path(&self) -> PathBuf {
        self.0.path().join("log")
    }

    fn lines(&self) -> Vec<Value> {
        read_log(&self.path())
            .lines()
            .filter_map(|line| serde_json::from_str::<Value>(line).ok())
            .map(|line| line.get("fields").cloned().unwrap_or(line))
            .collect()
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        show_on_failure("riprap", &self.path());
    }
}

fn with_defaults(service: &str, servers: &[SocketAddr], settings: &str) -> String {
    let mut file: Table = format!("[{service}]\n{settings}").parse().unwrap();
    let servers: Vec<_> = servers.iter().map(SocketAddr::to_string).collect();
    let defaults: [(_, _, toml::Value); 5] = [
        ("runtime", "log_format", "json".into()),
        ("runtime", "workers", 2.into()),
        ("admin", "listen", "127.0.0.1:0".into()),
        (service, "listen", "127.0.0.1:0".into()),
        (service, "servers", servers.into()),
    ];
    for (table, key, value) in defaults.into_iter().filter(|(table, key, _)| (*table, *key) != ("admin", "servers")) {
        let table = file.entry(table).or_insert(Table::new().into());
        table.as_table_mut().unwrap().entry(key).or_insert(value);
    }
    file.to_string()
}
