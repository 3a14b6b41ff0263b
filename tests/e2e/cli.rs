//! The commands, their settings and the admin listener, through the real binary.

use std::fs;
use std::net::TcpListener;
use std::process::Command;

use nix::sys::signal::Signal;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::harness::{Certificate, Database, Folder, Port, Postgres, Process, Riprap, wait_until, within};

const SECRET: &str = "hunter2";

/// A folder of settings, from which riprap is not run, so that relative paths are put to the test.
struct Setup {
    folder: Folder,
    /// A server that is down.
    server: Port,
}

impl Setup {
    /// `settings` continues the table `[postgres]`, at line 4.
    fn new(settings: &str) -> Self {
        let setup = Self { folder: Folder::new(), server: Port::reserve() };
        let server = setup.server.address();
        let file = format!("[postgres]\nlisten = '127.0.0.1:0'\nservers = ['{server}']\n{settings}");
        setup.folder.write("proxy.toml", file);
        setup
    }

    fn command(&self, subcommand: &str) -> Command {
        let mut command = riprap(&[subcommand, "--config"]);
        command.arg(self.folder.path().join("proxy.toml"));
        command
    }

    /// The log of a run that is stopped as soon as `ready` shows in it.
    async fn log_until(&self, command: &mut Command, ready: &str) -> String {
        let log = self.folder.write("log", "");
        let mut process = Process::spawn(command, &log, Signal::SIGKILL);
        let read = || fs::read_to_string(&log).unwrap();
        wait_until(ready, async || read().contains(ready) || process.status().is_some()).await;
        assert_eq!(process.status(), None, "{}", read());
        read()
    }

    /// What `check` says in refusing these settings, which must be what `run` says too.
    async fn refusal(&self) -> String {
        let (code, checked) = finish(&mut self.command("check")).await;
        assert_eq!(code, 2, "{checked}");
        let (code, ran) = finish(&mut self.command("run")).await;
        assert_eq!(code, 2, "{ran}");
        assert!(ran.ends_with(&checked), "{ran}\n{checked}");
        ran
    }
}

pub fn riprap(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_riprap"));
    command.args(args).env_clear();
    command
}

/// The exit code, and all that was printed.
pub async fn finish(command: &mut Command) -> (i32, String) {
    let folder = Folder::new();
    let log = folder.path().join("output");
    let status = Process::spawn(command, &log, Signal::SIGKILL).exit().await;
    (status.code().unwrap(), fs::read_to_string(log).unwrap())
}

pub async fn succeed(command: &mut Command) -> String {
    let (code, output) = finish(command).await;
    assert_eq!(code, 0, "{output}");
    output
}

#[track_caller]
pub fn assert_has(output: &str, words: &[&str]) {
    let found = output.lines().any(|line| words.iter().all(|word| line.contains(word)));
    assert!(found, "no line has {words:?} in:\n{output}");
}

#[tokio::test]
async fn a_flag_beats_the_environment_which_beats_the_file_which_beats_the_default() {
    let setup = Setup::new("lock_timeout = '1s'\nquery_timeout = '2s'");
    let mut check = setup.command("check");
    check
        .args(["--postgres", "flag:1,[::1]:2"])
        .env("RIPRAP_POSTGRES__SERVERS", "environment:1")
        .env("RIPRAP_POSTGRES__QUERY_TIMEOUT", "3s")
        .env("RIPRAP_PORT", "tcp://127.0.0.1:6432");
    let output = succeed(&mut check).await;
    assert_has(&output, &[r#"postgres.servers = ["flag:1", "[::1]:2"]"#, "# --postgres"]);
    assert_has(&output, &[r#"postgres.query_timeout = "3s""#, "# $RIPRAP_POSTGRES__QUERY_TIMEOUT"]);
    assert_has(&output, &[r#"postgres.lock_timeout = "1s""#, "proxy.toml:4"]);
    assert_has(&output, &[r#"postgres.connect_timeout = "15s""#, "# default"]);
    assert!(!output.contains("admin.") && !output.contains("amqp."), "{output}");
}

#[tokio::test]
async fn the_shipped_file_passes_without_advice_however_it_was_saved() {
    let setup = Setup::new("");
    let shipped = include_str!("../../proxy.toml");
    setup.folder.write("proxy.toml", shipped);
    let output = succeed(&mut setup.command("check")).await;
    assert!(output.ends_with("\n\nThe settings are valid.\n"), "{output}");

    setup.folder.write("proxy.toml", format!("\u{feff}{}", shipped.replace('\n', " \r\n")));
    assert_eq!(succeed(&mut setup.command("check")).await, output);
}

#[tokio::test]
async fn bad_usage_exits_2_and_says_what_to_do() {
    for (args, advice) in [
        (&[][..], "Usage:"),
        (&["serve"], "Usage:"),
        (&["run"], "pass --postgres HOST:PORT"),
        (&["check", "--postgres", "db"], "(--postgres): item 1: write HOST:PORT"),
        (&["check", "--config", "/nowhere/proxy.toml"], "/nowhere/proxy.toml"),
    ] {
        let (code, output) = finish(&mut riprap(args)).await;
        assert_eq!(code, 2, "{output}");
        assert_has(&output, &[advice]);
    }
}

#[tokio::test]
async fn bad_settings_stop_both_commands_with_key_place_and_fix() {
    let output = Setup::new("lock_timout = '1s'\nquery_timeout = 30").refusal().await;
    assert_has(&output, &["postgres.lock_timout", "proxy.toml:4", "did you mean lock_timeout?"]);
    assert_has(&output, &["postgres.query_timeout", "proxy.toml:5", r#""30s""#]);
}

#[tokio::test]
async fn files_that_would_stop_run_fail_check() {
    for (settings, culprit) in [
        ("tls = { cert = 'gone.crt', key = 'good.key' }", "gone.crt"),
        ("tls = { cert = 'junk', key = 'good.key' }", "junk"),
        ("server_tls = { mode = 'verify-full', ca = 'gone.crt' }", "gone.crt"),
        ("auth = { method = 'scram', users_file = 'gone.txt' }", "gone.txt"),
        ("auth = { method = 'scram', users_file = 'junk' }", "junk"),
    ] {
        let setup = Setup::new(settings);
        setup.folder.write("good.key", Certificate::new("localhost").key_pem);
        setup.folder.write("junk", SECRET);
        let output = setup.refusal().await;
        assert_has(&output, &["error:", culprit]);
        assert!(!output.contains(SECRET), "{output}");
    }
}

#[tokio::test]
async fn relative_paths_start_from_the_settings_file() {
    let setup = Setup::new("tls = { cert = 'a.crt', key = 'a.key' }");
    let certificate = Certificate::new("localhost");
    let cert = setup.folder.write("a.crt", certificate.cert_pem);
    setup.folder.write("a.key", certificate.key_pem);
    let output = succeed(&mut setup.command("check")).await;
    assert_has(&output, &["postgres.tls.cert", cert.to_str().unwrap()]);
}

#[tokio::test]
async fn no_secret_is_printed_even_from_a_broken_line() {
    let setup = Setup::new("auth = { auth_user = 'a', auth_password = 'hunter2' }\n[admin]\ntoken_file = 'token'");
    setup.folder.write("token", "hunter2\n");
    let mut output = succeed(&mut setup.command("check")).await;
    assert_has(&output, &["postgres.auth.auth_password", "<hidden>"]);
    for broken in [
        "auth.auth_password = hunter2",
        "auth.auth_password = 'hunter2",
        "auth.auth_password = ['hunter2']",
        "auth.auth_pasword = 'hunter2'",
        "auth.auth_password_file = 'hunter2'",
        "routes = [{ servers = ['postgres://app:hunter2@db:5432'] }]",
    ] {
        output += &Setup::new(broken).refusal().await;
    }
    assert!(!output.contains(SECRET), "{output}");
}

#[tokio::test]
async fn check_advises_and_run_logs_the_same_as_plain_text() {
    let setup = Setup::new("query_timeout = '5s'\n[admin]\nlisten = '127.0.0.1:0'");
    let checked = succeed(setup.command("check").args(["--replicas", "5", "--client-timeout", "10s"])).await;
    assert_has(&checked, &["advice:", "5 replicas can open 100 connections"]);
    assert_has(&checked, &["advice:", "up to 20s", "give up after 10s"]);

    let log = setup.log_until(&mut setup.command("run"), "service=admin").await;
    for output in [&checked, &log] {
        assert_has(output, &["lock_timeout (10s)", "query_timeout (5s)"]);
    }
    assert!(!log.contains('\x1b'), "{log:?}");
}

#[tokio::test]
async fn check_asks_the_server_how_many_connections_it_has_to_give() {
    let server = Postgres::with("max_connections = 45\nsuperuser_reserved_connections = 5").await;
    let login = server.database().await.direct();
    let setup = Setup::new("max_connections = 10");
    let check = async |replicas: &str, url: &str, password: &str| {
        finish(setup.command("check").args(["--replicas", replicas, "--url", url]).env("PGPASSWORD", password)).await
    };

    let (code, output) = check("3", &login.url(), SECRET).await;
    assert!(code == 0 && output.contains("leaves 40 connections") && !output.contains("advice:"), "{output}");
    let (code, output) = check("4", &login.url().replace(&format!(":{}", login.password), ""), &login.password).await;
    assert_eq!(code, 0, "{output}");
    assert_has(&output, &["advice:", "4 replicas can open 40 connections", "the server has 40"]);

    for (url, expected, cause) in [
        (login.clone().password(SECRET).url(), 1, "28P01"),
        (format!("postgres://app:{SECRET}@{}/app", setup.server.address()), 1, "refused"),
        (format!("app:{SECRET}@{}", login.address), 2, "--url: write postgres://"),
    ] {
        let (code, output) = check("1", &url, "").await;
        assert!(code == expected && output.contains(cause) && !output.contains(SECRET), "{output}");
    }
}

#[tokio::test]
async fn rust_log_sets_the_level() {
    let setup = Setup::new("query_timeout = '5s'");
    let log = setup.log_until(setup.command("run").env("RUST_LOG", "warn"), "WARN").await;
    assert!(!log.contains("starting"), "{log}");
}

#[tokio::test]
async fn run_raises_its_limit_on_open_files() {
    let setup = Setup::new("");
    let mut shell = Command::new("sh");
    shell
        .args(["-c", r#"ulimit -Sn 64 && ulimit -Hn 512 && exec "$@""#, "sh"])
        .arg(env!("CARGO_BIN_EXE_riprap"))
        .args(setup.command("run").get_args())
        .env_remove("RUST_LOG");
    setup.log_until(&mut shell, "open_files=512").await;
}

#[tokio::test]
async fn a_port_in_use_exits_1_and_is_named() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap().to_string();
    for (variable, key) in [("RIPRAP_POSTGRES__LISTEN", "postgres.listen"), ("RIPRAP_ADMIN__LISTEN", "admin.listen")] {
        let (code, output) = finish(Setup::new("").command("run").env(variable, &address)).await;
        assert_eq!(code, 1, "{output}");
        assert_has(&output, &["error:", key, &address]);
    }
}

#[tokio::test]
async fn it_is_healthy_with_its_server_down_and_stops_cleanly() {
    let server = Port::reserve();
    for (workers, signal) in [(1, Signal::SIGTERM), (2, Signal::SIGINT)] {
        let mut riprap = Riprap::start(server.address(), &format!("[runtime]\nworkers = {workers}")).await;
        for (path, status) in [("/healthz", 200), ("/readyz", 200), ("/metrics", 200), ("/other", 404)] {
            assert_eq!(riprap.get(path).await.0, status, "{path}");
        }
        riprap.process.signal(signal);
        assert_eq!(riprap.process.exit().await.code(), Some(0));
    }
}

#[tokio::test]
async fn stalled_http_clients_are_dropped() {
    let server = Port::reserve();
    let riprap = Riprap::start(server.address(), "").await;
    let silent = TcpStream::connect(riprap.admin).await.unwrap();
    let mut halfway = TcpStream::connect(riprap.admin).await.unwrap();
    halfway.write_all(b"GET /healthz HTTP/1.1\r\n").await.unwrap();
    assert_eq!(riprap.get("/healthz").await.0, 200);
    for mut client in [silent, halfway] {
        assert_eq!(within("riprap to hang up", client.read(&mut [0])).await.unwrap(), 0);
    }
}

#[tokio::test]
async fn every_metric_is_documented_and_times_have_buckets() {
    let db = Database::shared().await;
    let riprap = Riprap::start(&db, r#"query_timeout = "1s""#).await;
    db.via(&riprap).wire().await.query("SELECT pg_sleep(60)").await;
    riprap.wait_for_metric("riprap_postgres_signals_total", &[], 1.0).await;

    let scrape = riprap.metrics().await.0;
    assert_has(&scrape, &["riprap_postgres_wait_seconds_bucket", r#"le="0.001""#]);
    for declared in scrape.lines().filter_map(|line| line.strip_prefix("# TYPE ")) {
        let (name, kind) = declared.split_once(' ').unwrap();
        assert_has(include_str!("../../docs/monitoring.md"), &[&format!("| `{name}` | {kind} |")]);
    }
}
