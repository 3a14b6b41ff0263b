//! A private Postgres server that a test may stop, crash, copy and reconfigure.

use std::fs::{self, Permissions};
use std::net::SocketAddr;
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, Uid, User};
use tokio::sync::OnceCell;

use super::process::{read_log, show_on_failure};
use super::{Certificate, Database, Folder, Login, Port, Process, Wire, run, wait_until};

const SETTINGS: &str = "
listen_addresses = '127.0.0.1'
unix_socket_permissions = 0700
password_encryption = 'scram-sha-256'
fsync = off
full_page_writes = off
autovacuum = off
jit = off
shared_buffers = 16MB
max_wal_size = 128MB
wal_keep_size = 64MB
dynamic_shared_memory_type = mmap
";

/// The harness is the superuser, over the socket in the server's folder. Tests come over TCP.
const HBA_LOCAL: &str = "local all all trust\nlocal replication all trust\n";
const HBA_TCP: &str = "host all all 127.0.0.1/32 scram-sha-256
host replication all 127.0.0.1/32 scram-sha-256";

/// The path of one of Postgres's programs: in `PG_BIN`, or else in Debian's newest version.
pub fn pg_program(name: &str) -> PathBuf {
    let newest = || {
        let versions = fs::read_dir("/usr/lib/postgresql").ok()?;
        let folders = versions.flatten().map(|version| version.path().join("bin"));
        folders.filter(|bin| bin.join("initdb").exists()).max()
    };
    let bin = std::env::var_os("PG_BIN").map(PathBuf::from).or_else(newest);
    bin.expect("no Postgres server is installed: run scripts/test, or set PG_BIN").join(name)
}

/// Who owns the servers, if not the current user: Postgres refuses to run as root.
static OWNER: LazyLock<Option<User>> = LazyLock::new(|| {
    Uid::effective().is_root().then(|| {
        let user = User::from_name("postgres").unwrap();
        user.expect("as root, the tests need a user named postgres")
    })
});

fn as_owner(program: impl AsRef<Path>) -> Command {
    let mut command = Command::new(program.as_ref());
    command.current_dir("/");
    if let Some(owner) = &*OWNER {
        command.uid(owner.uid.as_raw()).gid(owner.gid.as_raw());
    }
    command
}

fn give_to_owner(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
    if let Some(owner) = &*OWNER {
        chown(path, Some(owner.uid.as_raw()), Some(owner.gid.as_raw())).unwrap();
    }
}

fn owned_folder() -> Folder {
    let folder = Folder::new();
    give_to_owner(folder.path(), 0o700);
    folder
}

/// The one `initdb` of a run. Copying its result is several times quicker.
async fn template_data() -> PathBuf {
    static TEMPLATE: OnceCell<Folder> = OnceCell::const_new();
    let folder = TEMPLATE.get_or_init(async || {
        let folder = owned_folder();
        run(as_owner(pg_program("initdb"))
            .args(["-N", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--locale=C"])
            .arg(folder.path().join("data")))
        .await;
        folder
    });
    folder.await.path().join("data")
}

pub struct Postgres {
    // First, so that it has ended by the time its folder goes.
    process: Option<Process>,
    folder: Folder,
    port: Port,
}

impl Postgres {
    /// The server for all tests that do not disturb it.
    pub async fn shared() -> &'static Self {
        static SHARED: OnceCell<Postgres> = OnceCell::const_new();
        SHARED.get_or_init(|| Self::with("max_connections = 400\nshared_buffers = 128MB")).await
    }

    pub async fn new() -> Self {
        Self::with("").await
    }

    /// A server with these lines added to its `postgresql.conf`.
    pub async fn with(settings: &str) -> Self {
        let mut server = Self::copy_of_template().await;
        server.configure(settings);
        server.start().await;
        server
    }

    /// A server that offers TLS.
    pub async fn with_tls(certificate: &Certificate) -> Self {
        let mut server = Self::copy_of_template().await;
        server.write("server.crt", &certificate.cert_pem);
        server.write("server.key", &certificate.key_pem);
        server.configure("ssl = on");
        server.start().await;
        server
    }

    /// A new server that streams from this one.
    pub async fn standby(&self) -> Self {
        let mut standby = Self::empty();
        run(as_owner(pg_program("pg_basebackup"))
            .args(["-R", "-N", "-c", "fast", "-U", "postgres"])
            .args(["-p", &self.address().port().to_string(), "-h"])
            .arg(self.folder.path())
            .arg("-D")
            .arg(standby.data()))
        .await;
        standby.start().await;
        standby
    }

    pub fn address(&self) -> SocketAddr {
        self.port.address()
    }

    /// Its Unix socket, on which it trusts everybody.
    pub fn socket(&self) -> PathBuf {
        self.folder.path().join(format!(".s.PGSQL.{}", self.address().port()))
    }

    /// A new database, owned by a new role with a SCRAM password.
    pub async fn database(&self) -> Database {
        Database::create(self.superuser(), self.address()).await
    }

    /// A superuser's connection to the database `postgres`.
    pub async fn admin(&self) -> Wire {
        self.superuser().wire().await
    }

    /// A superuser's connection to this server's copy of `db`.
    pub async fn admin_of(&self, db: &Database) -> Wire {
        self.superuser().database(&db.name).wire().await
    }

    pub fn log(&self) -> String {
        read_log(&self.log_path())
    }

    /// Starts a stopped server, and waits until it takes logins.
    pub async fn start(&mut self) {
        assert!(self.process.is_none(), "the server is already running");
        let mut command = as_owner(pg_program("postgres"));
        command.args(["-p", &self.address().port().to_string()]);
        command.arg("-D").arg(self.data()).arg("-k").arg(self.folder.path());
        let mut process = Process::spawn(&mut command, &self.log_path(), Signal::SIGQUIT);
        wait_until("Postgres to start", async || {
            assert_eq!(process.status(), None, "Postgres did not start");
            self.superuser().is_accepted().await
        })
        .await;
        self.process = Some(process);
    }

    /// A fast shutdown, which the server announces to its clients.
    pub async fn stop(&mut self) {
        let mut process = self.process.take().expect("a running server");
        process.signal(Signal::SIGINT);
        process.exit().await;
    }

    pub async fn restart(&mut self) {
        self.stop().await;
        self.start().await;
    }

    /// SIGKILL for the postmaster and all its children.
    pub async fn crash(&mut self) {
        let mut process = self.process.take().expect("a running server");
        process.kill_with_children().await;
    }

    /// SIGKILL for one backend, as the kernel does when memory runs out. The postmaster ends all
    /// others, and recovers.
    pub async fn crash_a_backend(&self) {
        let mut backend = self.admin().await;
        let recoveries = || self.log().matches("ready to accept connections").count();
        let before = recoveries();
        kill(Pid::from_raw(backend.pid().cast_signed()), Signal::SIGKILL).unwrap();
        backend.until_closed().await;
        wait_until("Postgres to recover", async || recoveries() > before).await;
    }

    /// Freezes the process that puts asynchronous commits on disk, until the next crash.
    pub async fn stop_wal_writer(&self) {
        let pid = self.admin().await.value("SELECT pid FROM pg_stat_activity WHERE backend_type = 'walwriter'").await;
        kill(Pid::from_raw(pid.parse().unwrap()), Signal::SIGSTOP).unwrap();
    }

    pub async fn promote(&self) {
        assert_eq!(self.admin().await.value("SELECT pg_promote()").await, "t");
    }

    /// Makes this stopped server a standby of `primary` from its next start.
    pub fn follow(&self, primary: &Self) {
        let (host, port) = (primary.folder.path().display(), primary.address().port());
        let source = format!("primary_conninfo = 'host={host} port={port} user=postgres'\n");
        self.write("postgresql.auto.conf", &source);
        self.write("standby.signal", "");
    }

    /// Makes this stopped standby a writable copy, on the same timeline, from its next start.
    pub fn stop_following(&self) {
        fs::remove_file(self.data().join("standby.signal")).unwrap();
    }

    /// Adds lines to `postgresql.conf`, for the next start or reload.
    pub fn configure(&self, settings: &str) {
        let old = fs::read_to_string(self.data().join("postgresql.conf")).unwrap();
        self.write("postgresql.conf", &format!("{old}\n{settings}\n"));
    }

    /// Replaces the rules of `pg_hba.conf` for TCP clients.
    pub async fn set_hba(&self, rules: &str) {
        self.write("pg_hba.conf", &format!("{HBA_LOCAL}{rules}\n"));
        self.reload().await;
    }

    /// Puts a rule for the Unix socket ahead of the usual ones. The superuser stays trusted.
    pub async fn set_local_hba(&self, rule: &str) {
        self.write("pg_hba.conf", &format!("local all postgres trust\n{rule}\n{HBA_LOCAL}{HBA_TCP}\n"));
        self.reload().await;
    }

    /// Has the server read its files again, and waits until new connections see them.
    pub async fn reload(&self) {
        let loaded = async || self.admin().await.value("SELECT pg_conf_load_time()").await;
        let before = loaded().await;
        self.admin().await.run("SELECT pg_reload_conf()").await;
        wait_until("Postgres to reload", async || loaded().await != before).await;
    }

    fn empty() -> Self {
        Self { process: None, folder: owned_folder(), port: Port::reserve() }
    }

    async fn copy_of_template() -> Self {
        let server = Self::empty();
        run(as_owner("cp").arg("-a").arg(template_data().await).arg(server.data())).await;
        server.configure(SETTINGS);
        server.write("pg_hba.conf", &format!("{HBA_LOCAL}{HBA_TCP}\n"));
        server
    }

    fn superuser(&self) -> Login {
        Login::new(self.address(), "postgres", "", "postgres").socket(self.socket())
    }

    /// Writes a file of its data directory.
    pub fn write(&self, name: &str, contents: &str) {
        let path = self.data().join(name);
        fs::write(&path, contents).unwrap();
        give_to_owner(&path, 0o600);
    }

    fn data(&self) -> PathBuf {
        self.folder.path().join("data")
    }

    fn log_path(&self) -> PathBuf {
        self.folder.path().join("log")
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        show_on_failure(&format!("Postgres at {}", self.address()), &self.log_path());
    }
}
