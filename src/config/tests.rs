//! Settings from text to values, errors and advice.

use std::fs;
use std::time::Duration;

use super::*;

fn load_with(files: &[(&str, &str)], environment: &[(&str, &str)]) -> Result<Settings, String> {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in files {
        fs::write(folder.path().join(name), text).unwrap();
    }
    let inputs = Inputs {
        file: Some(folder.path().join("proxy.toml")),
        environment: environment.iter().map(|(name, value)| (name.into(), value.into())).collect(),
        flags: Vec::new(),
    };
    let prefix = format!("{}/", folder.path().display());
    Settings::load(&inputs).map_err(|error| error.to_string().replace(&prefix, ""))
}

fn load(file: &str) -> Result<Settings, String> {
    load_with(&[("proxy.toml", file)], &[])
}

fn postgres(keys: &str) -> Postgres {
    load(&format!("[postgres]\n{keys}")).unwrap().postgres.unwrap()
}

#[test]
fn absent_sections_are_off_until_a_variable_names_them() {
    let settings = load("").unwrap();
    assert!(settings.postgres.is_none() && settings.amqp.is_none() && settings.admin.is_none());

    let environment = [
        ("RIPRAP_POSTGRES__AUTH__ALLOW_TRUST", "true"),
        ("RIPRAP_POSTGRES__PIN_ON", "set_tenant, set_shard"),
        ("RIPRAP_ADMIN_PORT", "tcp://10.0.0.1:9930"),
    ];
    let settings = load_with(&[("proxy.toml", "")], &environment).unwrap();
    let postgres = settings.postgres.unwrap();
    assert!(postgres.auth.allow_trust);
    assert_eq!(postgres.pin_on, ["set_tenant", "set_shard"]);
    assert!(settings.admin.is_none());
}

#[test]
fn the_image_serves_a_protocol_only_once_it_is_configured() {
    let dockerfile = include_str!("../../Dockerfile").lines().filter(|line| !line.starts_with('#'));
    let words = dockerfile.flat_map(str::split_whitespace).filter(|word| word.starts_with("RIPRAP_"));
    let image: Vec<_> = words.filter_map(|word| word.split_once('=')).collect();
    let listeners = |file, more: &[(&str, &str)]| {
        let settings = load_with(&[("proxy.toml", file)], &[more, &image].concat()).unwrap();
        let listeners = [settings.postgres.and_then(|it| it.listen.tcp().next()), settings.amqp.map(|it| it.listen)];
        listeners.map(|listen| listen.map_or("off".to_owned(), |it| it.to_string()))
    };
    assert_eq!(listeners("", &[]), ["off", "off"]);
    assert_eq!(listeners("", &[("RIPRAP_POSTGRES__SERVERS", "db:5432")]), ["0.0.0.0:6432", "off"]);
    assert_eq!(listeners("[amqp]\nlisten = '127.0.0.1:1'", &[]), ["off", "0.0.0.0:5673"]);
    assert_eq!(listeners("", &[("RIPRAP_AMQP__LISTEN", "0.0.0.0:7")]), ["off", "0.0.0.0:7"]);

    let flags = vec![Flag { name: "--postgres", key: &["postgres", "servers"], value: "db:5432".into() }];
    let environment = image.iter().map(|(name, value)| (name.into(), value.into())).collect();
    let settings = Settings::load(&Inputs { file: None, environment, flags }).unwrap();
    assert!(settings.postgres.unwrap().listen.tcp().all(|it| it.ip().is_unspecified()) && settings.amqp.is_none());
}

#[test]
fn durations_have_units_and_zero_is_off() {
    for (written, millis) in [
        (r#""10s""#, Some(10_000)),
        (r#""1m 30s""#, Some(90_000)),
        (r#""500ms""#, Some(500)),
        (r#""1.5s""#, Some(1_500)),
        (r#""0s""#, None),
        (r#""0""#, None),
        ("0", None),
    ] {
        let timeout = postgres(&format!("lock_timeout = {written}")).base.lock_timeout;
        assert_eq!(timeout.get(), millis.map(Duration::from_millis), "{written}");
    }
}

#[test]
fn the_first_matching_route_overrides_only_what_it_sets() {
    let postgres = postgres(
        r#"lock_timeout = "2s"
        [[postgres.routes]]
        database = "report*"
        user = "*_ro"
        connect_timeout = "3s"
        servers = ["[::1]:5433"]
        [[postgres.routes]]
        database = "reports"
        mode = "session""#,
    );
    let first = Route {
        servers: vec![Address { host: "::1".into(), port: 5433 }],
        connect_timeout: Timeout::from_secs(3),
        outage_timeout: Timeout::from_secs(3),
        ..postgres.base.clone()
    };
    assert_eq!(first.lock_timeout, Timeout::from_secs(2));
    assert_eq!(*postgres.route(b"\xff_ro", b"reports"), first);
    assert_eq!(postgres.route(b"app", b"reports").mode, Mode::Session);
    assert_eq!(*postgres.route(b"app", b"app"), postgres.base.clone());
}

#[test]
fn a_set_outage_timeout_does_not_follow_a_routes_connect_timeout() {
    let postgres = postgres("outage_timeout = '1m'\n[[postgres.routes]]\nconnect_timeout = '3s'");
    assert_eq!(postgres.route(b"app", b"app").outage_timeout, Timeout::from_secs(60));
}

#[test]
fn a_secret_comes_from_the_stronger_of_its_two_keys() {
    let token = |file, environment: &[_]| {
        let files = [("proxy.toml", file), ("token", "\u{feff}in a file \r\n")];
        load_with(&files, environment).map(|settings| settings.admin.unwrap().token.unwrap().expose().to_owned())
    };
    assert_eq!(token("admin.token_file = 'token'", &[]).unwrap(), "in a file ");
    assert_eq!(token("admin.token_file = 'gone'", &[("RIPRAP_ADMIN__TOKEN", "123")]).unwrap(), "123");
    let both = token("admin = { token = 'x', token_file = 'token' }", &[]).unwrap_err();
    assert!(both.contains("keep only one"), "{both}");
}

#[test]
fn a_secrets_file_may_have_blank_lines_but_only_one_other() {
    let token = |text| {
        let settings = load_with(&[("proxy.toml", "admin.token_file = 'token'"), ("token", text)], &[]);
        settings.map(|settings| settings.admin.unwrap().token.unwrap().expose().to_owned())
    };
    for text in ["a b", "a b\r", "a b\n  \n", "\t\r\na b\r\n\r\n"] {
        assert_eq!(token(text).unwrap(), "a b", "{text:?}");
    }
    for (text, fix) in [(" \n", "is empty"), ("a\nb", "on one line"), ("a\rb", "on one line"), ("a\0", "on one line")] {
        assert!(token(text).unwrap_err().contains(fix), "{text:?}");
    }
}

#[test]
fn settings_and_secrets_may_be_in_utf_16_as_powershell_writes_them() {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in [("proxy.toml", "\u{feff}admin.token_file = 'token'\r\n"), ("token", "\u{feff}sésame\r\n")] {
        fs::write(folder.path().join(name), Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes))).unwrap();
    }
    let settings = Settings::load(&Inputs { file: Some(folder.path().join("proxy.toml")), ..Inputs::default() });
    assert_eq!(settings.unwrap().admin_token().unwrap().expose(), "sésame");
}

#[test]
fn every_problem_is_reported_once_with_its_key_place_and_fix() {
    let file = "[postgres]\nlock_timout = '1s'\n\n[[postgres.routes]]\nquery_timeout = 30\n[[postgres.routes]]";
    let environment = [("RIPRAP_POSTGRES__MODE", "transaction"), ("RIPRAP_POSTGRES__LOCK_TIMEOUT", "25d")];
    let errors = load_with(&[("proxy.toml", file)], &environment).unwrap_err();
    assert_eq!(
        errors.lines().collect::<Vec<_>>(),
        [
            r#"postgres.mode ($RIPRAP_POSTGRES__MODE): write one of "auto", "session""#,
            r#"postgres.lock_timeout ($RIPRAP_POSTGRES__LOCK_TIMEOUT): Postgres takes at most 2147483647 ms; write up to "24d", or 0 for off"#,
            r#"postgres.routes[0].query_timeout (proxy.toml:5): a number needs a unit; write "30s" or "30ms""#,
            "postgres.lock_timout (proxy.toml:2): unknown key; did you mean lock_timeout?",
        ]
    );
}

#[test]
fn nonsense_is_refused() {
    const SWEEP: &str = "name = 'a', url = 'postgres://db', find = 'f', fix = '$1'";
    const CLAIM: &str = "claim = '$1 FOR UPDATE'";
    for (file, expected) in [
        ("postgres = 'db:5432'", "it is a section"),
        ("postgres.min_connections = 21", "above max_connections (20)"),
        ("postgres.routes = [{ server_user = 'a' }]", "never check the client's own password"),
        ("postgres.routes = [{ server_password = 'a' }]", "server_password needs its user"),
        ("postgres.routes = [{ parameters = { User = 'a' } }]", "name a setting of Postgres"),
        ("postgres.routes = [{ auth_query = 'SELECT 1' }]", "write $1"),
        ("postgress.mode = 'auto'", "did you mean postgres?"),
        ("postgres.pool_size = 5", "the keys here are listen, socket_mode"),
        ("postgres.listen = ':6432'", "an IP address and a port"),
        ("postgres.listen = []", "list from 1 to 32"),
        ("postgres.listen = ['127.0.0.1:1', 'run']", "item 2: write an IP address"),
        ("postgres.listen = ['0.0.0.0:1', '127.0.0.1:1']", "overlap"),
        ("postgres.listen = ['127.0.0.1:1', '/run/', '/run/.s.PGSQL.1']", "/run/.s.PGSQL.1 is listed twice"),
        ("postgres.listen = '/run:0'", "a port from 1 to 65535"),
        ("postgres.listen = '@riprap'", "abstract sockets"),
        ("postgres = { listen = '/run:5432', servers = ['/run'] }", "riprap itself listens on /run/.s.PGSQL.5432"),
        ("postgres.socket_mode = 0o770", "in octal and in quotes"),
        ("postgres.socket_mode = '0778'", "in octal and in quotes"),
        ("postgres.proxy_protocol_from = ['10.0.0.0/33']", "an IP address or a range"),
        ("amqp.servers = ['/run']", "only Postgres has Unix sockets"),
        ("postgres.servers = 'db:5432'", "write a list"),
        ("postgres.servers = []", "at least one server"),
        ("postgres.servers = ['db:1', 'db']", "item 2: write HOST:PORT"),
        ("postgres.servers = ['::1:5432']", "write HOST:PORT"),
        ("postgres.servers = ['db:0']", "a port from 1"),
        ("postgres.servers = ['localhost:6432']", "riprap itself listens"),
        ("postgres.listen = '0.0.0.0:5432'", "riprap itself listens"),
        ("postgres.mode =\u{a0}'auto'", "no-break space"),
        ("postgres.mode = “auto”", "curly quotes"),
        ("postgres.pin_on = ['set_tenant()']", "bare name"),
        ("postgres.max_connections = -1", "a whole number"),
        ("postgres.max_connections = '20'", "without quotes"),
        ("postgres.max_prepared_statements = 0", "1 or more"),
        ("postgres.replay_reads = 'yes'", "true or false"),
        ("postgres.lock_timeout = '10'", "needs a unit"),
        ("postgres.lock_timeout = '500us'", "whole milliseconds"),
        ("postgres.lock_timeout = '-1s'", "write a duration"),
        ("postgres.server_lifetime = '10M'", "small m"),
        ("postgres.server_lifetime = '2y'", "at most"),
        ("postgres.routes.user = 'app'", "double brackets"),
        ("postgres.auth.method = 'scram'", "users_file or auth_user"),
        ("postgres.auth.auth_password = 'x'", "needs its user"),
        ("postgres.auth.auth_query = 'SELECT 1'", "$1"),
        ("postgres.tls.cert = 'a.crt'", "needs its private key"),
        ("postgres.server_tls.mode = 'verify-ca'", "needs ca"),
        ("postgres.signals.unavailable = '08r07'", "capital letters"),
        ("postgres.signals.unavailable = '01000'", "not errors"),
        ("postgres.signals.unavailble = '08006'", "did you mean unavailable?"),
        ("postgres = {}\nadmin.listen = '0.0.0.0:6432'", "postgres.listen has that port"),
        ("admin.token_file = 'gone'", "cannot read that file"),
        ("runtime.workers = 5000", "from 0 to 1024"),
        ("amqp.max_memory = 256", "with its unit"),
        ("amqp.server_tls.mode = 'prefer'", "cannot negotiate"),
        ("amqp.quick.jitter = 20", "from 0.0 to 1.0"),
        ("amqp.quick.multiplier = nan", "write a number"),
        ("amqp.quick.first_pause = 0", "cannot be off"),
        ("amqp.quick.first_pause = '1m'", "under first_pause"),
        ("amqp.max_crashes = 2", "write 3 or more, or 0 to turn it off"),
        ("amqp.queues = [{ ordered = true }]", "match (proxy.toml:1): it is missing"),
        ("amqp.queues = [{ match = '*', depends_on = ['postgres'] }]", "add a [postgres] section"),
        ("amqp.queues = [{ match = '*', depends_on = ['a'] }]", "no dependency is defined"),
        ("dependencies.a.probe = 'tcp://a'", "starts with http://"),
        ("dependencies.a = { probe = 'http://a', window = 2 }", "could never open"),
        ("dependencies.postgres.probe = 'http://a'", "riprap's own cluster"),
        ("forward = [{ queue = 'q', to = 'http://a' }]", "starts with amqp://"),
        (&format!("recovery = [{{ {SWEEP}, {CLAIM} }}, {{ {SWEEP}, {CLAIM} }}]"), "has that name"),
    ] {
        let error = load(file).expect_err(file);
        assert!(error.contains(expected) && error.lines().count() == 1, "{file}\n{error}");
    }
}

#[test]
fn an_http_url_is_normalised_but_never_repaired() {
    let probe =
        |url: &str| load(&format!("dependencies.a.probe = '{url}'")).map(|it| it.dependencies["a"].probe.clone());
    for (written, requested, shown) in [
        (" HTTP://Billing:80 ", "http://billing/", "http://billing/"),
        (
            "https://[::1]:8/a%2Fb?k=hunter2+@#part",
            "https://[::1]:8/a%2Fb?k=hunter2+@",
            "https://[::1]:8/a%2Fb?<hidden>",
        ),
        ("http://a:1234/b%40c", "http://a:1234/b%40c", "http://a:1234/b%40c"),
        ("http://my_host/a@b", "http://my_host/a@b", "http://my_host/a@b"),
    ] {
        let url = probe(written).unwrap();
        assert_eq!((&*url.0, &*url.to_string()), (requested, shown));
    }
    for (written, fix) in [
        ("http:hunter2", "starts with http://"),
        ("http:///hunter2", "starts with http://"),
        (r"http://a\hunter2", "starts with http://"),
        ("http://a/hunter2 b", "starts with http://"),
        ("http://a:99999/hunter2", "starts with http://"),
        ("http://a:hunter2/b@c", "take the password out"),
        ("http://a:1234/hunter2@c/", "take the password out"),
        ("http://a:1234?hunter2@c/", "take the password out"),
        ("http://a:1234#hunter2@c/", "take the password out"),
        ("http://a:/hunter2@c/", "take the password out"),
        ("http://a/b:hunter2@c/", "take the password out"),
        ("http://a:hunter2@b", "take the password out"),
        ("http://hunter2@b", "take the password out"),
    ] {
        let error = probe(written).expect_err(written);
        assert!(error.contains(fix) && !error.contains("hunter2") && !error.contains("1234"), "{written}: {error}");
    }
}

#[test]
fn sections_for_queues_and_sweeps_are_read() {
    let settings = load(
        r#"
        postgres = {}
        amqp.max_memory = "1 GB"
        amqp.quick.max_pause = "3s"
        amqp.queues = [{ match = "pay.*", depends_on = ["postgres", "billing"], quick = { retries = 5 } }]
        dependencies.billing.probe = "http://127.0.0.1:8080/health"
        [[forward]]
        url = "amqp://guest:hunter2@127.0.0.1/"
        queue = "invoices"
        to = "https://127.0.0.1/invoices?key=hunter2"
        dependency = "billing"
        [[recovery]]
        name = "stuck"
        url = "postgres://app:hunter2@127.0.0.1/app"
        find = "SELECT id FROM jobs"
        claim = "SELECT FROM jobs WHERE id = $1 for\nupdate;"
        fix = "DELETE FROM jobs WHERE id = $1"
        "#,
    )
    .unwrap();
    assert!(!format!("{:?}", settings.effective).contains("hunter2"));
    assert_eq!(settings.forward[0].concurrency, 8);
    assert_eq!(settings.recovery[0].every, Duration::from_secs(60));
    let amqp = settings.amqp.unwrap();
    assert_eq!(amqp.max_memory, ByteSize(1_000_000_000));
    assert_eq!(amqp.queues[0].retries.quick.total(), Duration::from_secs(1 + 2 + 3 + 3 + 3));
    assert_eq!(amqp.retries.patient.total(), Duration::from_secs(63 + 6 * 60));
}

#[test]
fn advice_names_each_conflict_once_where_it_is_made() {
    let advice = |file, deployment| load(file).unwrap().advice(deployment);
    let unknown = Deployment::default();
    let timeout = |seconds| Deployment { client_timeout: Some(Duration::from_secs(seconds)), ..unknown };
    let replicas = |count| Deployment { replicas: Some(count), ..unknown };

    for deployment in [unknown, timeout(46), replicas(4)] {
        assert_eq!(advice("[postgres]\n[amqp]", deployment), [""; 0]);
    }
    assert_eq!(advice("postgres.query_timeout = 0", unknown), [""; 0]);
    assert_eq!(advice("[postgres]", Deployment { server_connections: Some(101), ..replicas(5) }), [""; 0]);
    assert_eq!(advice("postgres.routes = [{ max_connections = 10 }]", replicas(9)), [""; 0]);
    for (file, deployment, expected) in [
        ("postgres = { query_timeout = '10s', routes = [{}] }", unknown, "postgres: lock_timeout (10s)"),
        ("postgres.routes = [{ query_timeout = '5s' }]", unknown, "postgres.routes[0]: lock_timeout"),
        ("[postgres]", timeout(45), "postgres: a statement can wait up to 45s"),
        ("postgres.query_timeout = 0", timeout(45), "postgres: a statement can wait without limit"),
        ("[postgres]", replicas(5), "postgres: 5 replicas can open 100 connections for each"),
        ("postgres.max_total_connections = 50", replicas(2), "postgres: 2 replicas can open 100 connections,"),
        ("[postgres]", Deployment { server_connections: Some(20), ..unknown }, "postgres: 1 replica can open 20"),
        ("postgres.routes = [{ user = 'a', max_connections = 30 }]", replicas(2), "postgres: 2 replicas can open 100"),
        (
            "postgres.routes = [{ user = 'a', servers = ['b:1'], max_connections = 50 }]",
            replicas(2),
            "postgres.routes[0]: 2",
        ),
        ("postgres.routes = [{ user = 'a', max_connections = 0 }]", replicas(1), "postgres: nothing caps"),
        ("admin = { listen = '0.0.0.0:1', peers = ['a:1'] }", unknown, "admin: without a token"),
        ("amqp.quick = { retries = 200 }", unknown, "amqp: the quick schedule"),
        ("amqp.max_hold = '5m'", unknown, "amqp: the patient schedule (7m 3s)"),
        ("amqp.queues = [{ match = 'a', quick.jitter = 0 }]", unknown, "amqp.queues[0]: the quick schedule has no"),
    ] {
        let advice = advice(file, deployment);
        assert!(matches!(&advice[..], [one] if one.starts_with(expected)), "{file}\n{advice:?}");
    }
}
