//! Set-ups in the shapes that packages, images, charts and operators give them.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use super::{SECRET, Setup};
use crate::harness::{Database, Riprap};

#[test]
fn a_packages_file_keeps_pgbouncers_defaults() {
    let ini = ";;;\n;;; Settings of the pooler\n;;;\n\n[databases]\n;; none = host=elsewhere\nshop =\nold-shop = dbname=shop port=5433\n\n\
        [users]\n\n[pgbouncer]\nlogfile = /var/log/postgresql/pgbouncer.log\npidfile = /var/run/postgresql/pgbouncer.pid\n\
        listen_addr = 127.0.0.1\n;listen_port = 1\nunix_socket_dir = /var/run/postgresql\nauth_file = userlist.txt\n";
    let setup = Setup::new(ini).with_users();
    let values = format!(
        r#"listen = ["127.0.0.1:6432", "/var/run/postgresql"]
        servers = ["/var/run/postgresql/.s.PGSQL.5432"]
        target = "any"
        require_route = true
        mode = "session"
        max_connections = 20
        max_clients = 100
        connect_timeout = "2m"
        auth.method = "scram"
        auth.users_file = "{}"
        tls.enable = false
        routes[0].database = "shop"
        routes[0].server_database = -
        routes[1].server_database = "shop"
        routes[1].servers = ["/var/run/postgresql/.s.PGSQL.5433"]"#,
        setup.path("userlist.txt")
    );
    let imported = setup.import();
    imported.assert_values(&values).assert_notes("dropped", "logfile pidfile").assert_notes("to do", "");
    imported.assert_notes("new bound", "idle_in_transaction_timeout keepalive lock_timeout max_memory query_timeout");
    imported.assert_notes("changed", "auth_file auth_type pool_mode");

    let bare = Setup::new("[databases]\n[pgbouncer]\nlisten_port = 7000\n").import();
    bare.assert_values("listen = \"/tmp/.s.PGSQL.7000\"\nrequire_route = true");
}

#[test]
fn an_images_file_with_a_fallback_and_auth_user() {
    let ini = "################## Generated ##################\n[databases]\n* = host=db port=5432 auth_user=pooler\n\n[pgbouncer]\n\
        listen_addr = 0.0.0.0\nlisten_port = 5432\nunix_socket_dir =\nuser = postgres\nauth_file = /nowhere/userlist.txt\n\
        auth_type = scram-sha-256\nauth_query = SELECT * FROM lookup($1) WHERE 'a;b' <> \"x\" -- # \\n\npool_mode = transaction\n\
        max_client_conn = 500\ndefault_pool_size = 40\nmin_pool_size = 5\nreserve_pool_size = 5\n\
        ignore_startup_parameters = extra_float_digits\n\n# Log settings\nadmin_users = postgres\n\
        query_timeout = 0\nquery_wait_timeout = 2.5\nidle_transaction_timeout = 600\nserver_lifetime = 0\nnew_in_a_fork = 1";
    let imported = Setup::new(ini).import();
    imported.assert_values(
        r#"listen = "0.0.0.0:5432"
        servers = ["db:5432"]
        require_route = false
        routes[0].database = -
        mode = "auto"
        max_clients = 500
        max_connections = 40
        min_connections = 5
        query_timeout = "0s"
        connect_timeout = "2s 500ms"
        idle_in_transaction_timeout = "10m"
        server_lifetime = "1ms"
        auth.auth_user = "pooler"
        auth.auth_query = "SELECT * FROM lookup($1) WHERE 'a;b' <> \"x\" -- # \\n""#,
    );
    imported.assert_notes("dropped", "admin_users ignore_startup_parameters new_in_a_fork reserve_pool_size user");
    imported.assert_notes("new bound", "keepalive lock_timeout max_memory").assert_notes("to do", "auth_file");
}

#[test]
fn a_charts_file_with_forced_users_whose_passwords_go_only_to_files() {
    let ini = format!(
        "[databases]\nmeta = host=pg.default.svc dbname=airflow port=5432 pool_size=10 user=owner password='it''s {SECRET} #1'\n\
         results = host = pg.default.svc\tuser=app password={SECRET} timezone='Europe/Oslo' connect_query='SET a.b = ''{SECRET}'''\n\
         [pgbouncer]\nlisten_addr = 10.0.0.1, ::1 ,0.0.0.0\nauth_type = md5\nauth_file = userlist.txt\nmax_db_connections = 15\n\
         server_tls_sslmode = verify-full\nserver_tls_ca_file = root.crt\nserver_tls_ciphers = normal\nunix_socket_mode = 0770\n"
    );
    let setup = Setup::new(ini).with_users().with("root.crt", "");
    let imported = setup.import();
    imported.assert_notes("to do", "password").assert_notes("dropped", "connect_query server_tls_ciphers");
    imported.assert_values(
        r#"listen = ["0.0.0.0:6432", "[::1]:6432", "/tmp"]
        socket_mode = "0770"
        max_connections = 15
        max_total_connections = 30
        server_tls.mode = "verify-full"
        routes[0].server_database = "airflow"
        routes[0].server_user = "owner"
        routes[0].max_connections = 10
        routes[1].server_user = "app"
        routes[1].parameters.timezone = "Europe/Oslo""#,
    );

    let file = setup.path("secrets/server-password-1");
    let imported = setup.import_from(setup.0.path(), &["--secrets", "secrets"]);
    imported
        .assert_notes("to do", "")
        .assert_values(&format!("routes[0].server_password_file = {file:?}\nroutes[1].server_password_file = -"));
    assert_eq!(fs::read_to_string(&file).unwrap(), format!("it's {SECRET} #1"));
    assert_eq!(fs::metadata(file).unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn an_operators_files_with_includes_users_and_look_ups_that_differ() {
    let ini = "[pgbouncer]\n%include conf.d/global.ini\nauth_file = userlist.txt\nauth_type = hba\nauth_hba_file = conf.d/hba\n\
        client_tls_sslmode = require\nclient_tls_ca_file = ca\nclient_tls_cert_file = crt\nclient_tls_key_file = key\n\
        [databases]\n%include conf.d/databases.ini\nbatch = pool_mode=session pool_size=2\nviewer = pool_mode=transaction\n\
        [peers]\n1 = host=/tmp/one\n";
    let setup = Setup::new(ini)
        .with_users()
        .with("conf.d/global.ini", "pool_mode = transaction\n%include sizes.ini\n")
        .with("conf.d/sizes.ini", "default_pool_size = 7")
        .with("conf.d/hba", "hostssl all app 10.0.0.0/8 cert\nhost all all samenet md5\nlocal all all trust\n")
        .with(
            "conf.d/databases.ini",
            "* = host=fd00::1 auth_user=pooler auth_dbname=main\nmain = host=old\nmain = host=a,b dbname=postgres\n\
             'tenant*' = host=a\n[users]\n",
        );
    let imported = setup.import();
    imported.assert_values(
        r#"max_connections = 7
        require_route = false
        servers = ["[fd00::1]:5432"]
        auth.auth_user = -
        auth.allow_trust = true
        tls.require = true
        tls.client_cert = "optional"
        tls.client_dns_names = true
        routes[0].database = "main"
        routes[0].user = "batch"
        routes[0].servers = ["a:5432", "b:5432"]
        routes[0].mode = "session"
        routes[0].max_connections = 2
        routes[1].user = "*"
        routes[1].auth_user = -
        routes[2].database = "*"
        routes[2].user = "batch"
        routes[3].auth_user = "pooler"
        routes[3].auth_database = "postgres"
        routes[4].database = -"#,
    );
    imported.assert_notes("dropped", "[peers] a tenant*");
    assert!(imported.notes.contains("hba, line 2: PgBouncer skipped this rule"), "{}", imported.notes);
}

#[test]
fn each_auth_type_gets_rules_that_ask_as_much() {
    for (kind, values) in [
        ("trust", "auth.method = \"scram\"\nauth.allow_trust = true\nroutes[0].server_user = \"app\""),
        ("any", "auth.method = \"passthrough\"\nauth.allow_trust = true\nroutes[0].server_user = \"app\""),
        ("plain", "auth.method = \"scram\"\nauth.allow_trust = false\nauth.hba = -"),
        ("pam", "auth.method = \"passthrough\"\nauth.allow_trust = false\nroutes[0].server_user = -"),
    ] {
        let ini =
            format!("[databases]\na = host=h user=app\n[pgbouncer]\nauth_file = userlist.txt\nauth_type = {kind}");
        Setup::new(ini).with_users().import().assert_values(values);
    }
}

#[test]
fn a_host_may_be_a_folder_and_a_name_may_be_in_either_quotes() {
    let ini =
        "[databases]\n'a b' = host=/var/run/postgresql\n\"c \"\"d\"\"\" = host=/run/pg/,db port=5433\n[pgbouncer]";
    let imported = Setup::new(ini).import();
    imported.assert_values(
        r#"servers = ["/var/run/postgresql/.s.PGSQL.5432"]
        routes[0].database = "a b"
        routes[1].servers = ["/run/pg/.s.PGSQL.5433", "db:5433"]"#,
    );
    let toml: toml::Table = imported.toml.parse().unwrap();
    assert_eq!(toml["postgres"]["routes"][1]["database"].as_str(), Some(r#"c "d""#));
}

#[tokio::test]
async fn under_any_only_a_database_with_a_user_admits_clients() {
    let db = Database::shared().await;
    let server = format!("host=127.0.0.1 port={} dbname={}", db.address.port(), db.name);
    for (closed, open) in [("closed", "*"), ("*", "open")] {
        let ini = format!(
            "[databases]\n{closed} = {server}\n{open} = {server} user={}\n[pgbouncer]\nauth_type = any\nauth_file = users",
            db.user
        );
        let setup = Setup::new(ini).with("users", format!(r#""{}" "{}""#, db.user, db.password));
        let mut toml: toml::Table = setup.import().toml.parse().unwrap();
        let mut postgres = toml.remove("postgres").unwrap().try_into::<toml::Table>().unwrap();
        postgres.remove("listen");
        let settings = Vec::from_iter(postgres.iter().map(|(key, value)| format!("{key} = {value}")));
        let riprap = Riprap::start(&db, &settings.join("\n")).await;
        let anyone = db.via(&riprap).password("wrong");
        anyone.clone().database("open").wire().await.assert_usable().await;
        anyone.database("closed").refusal().await.assert_fatal("28000");
    }
}

#[test]
fn a_rule_without_a_password_is_named_if_users_have_only_verifiers() {
    let key = "AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA=";
    let verifier = format!("SCRAM-SHA-256$4096:c2FsdA==${key}:{key}");
    for (secret, method, is_named) in [(&*verifier, "peer", true), (&verifier, "md5", false), (SECRET, "peer", false)] {
        let setup = Setup::new("[databases]\n[pgbouncer]\nauth_file = users\nauth_type = hba\nauth_hba_file = hba")
            .with("users", format!(r#""app" "{secret}""#))
            .with("hba", format!("local all all {method}"));
        assert_eq!(setup.import().notes.contains("only a SCRAM verifier"), is_named, "{method}");
    }
}

#[test]
fn values_before_a_second_header_are_named_and_never_let_more_clients_in() {
    let ini = "[pgbouncer]\nauth_type = trust\nauth_file = userlist.txt\nmax_client_conn = 9\n[databases]\na = host=h\n[pgbouncer]\n";
    let imported = Setup::new(ini).with_users().import();
    imported.assert_values("auth.allow_trust = false\nmax_clients = 9").assert_notes("dropped", "auth_type");
    assert!(imported.notes.contains("changed: max_client_conn: PgBouncer ignored it"), "{}", imported.notes);
}

#[test]
fn a_relative_path_starts_from_the_working_directory_as_in_pgbouncer() {
    let setup =
        Setup::new("[databases]\n[pgbouncer]\nauth_file = userlist.txt").with_users().with("run/userlist.txt", "");
    let imported = setup.import_from(setup.path("run").as_ref(), &[]);
    imported
        .assert_values(&format!("auth.users_file = {:?}", setup.path("run/userlist.txt")))
        .assert_notes("to do", "auth_file");
}

#[test]
fn a_file_as_people_save_it_gives_the_same_settings() {
    let clean =
        "[databases]\nshop = host=db dbname=café\n[pgbouncer]\npool_mode = transaction\nlisten_addr = 127.0.0.1\n";
    let expected = Setup::new(clean).import().toml;
    let utf16 = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let typed = "  [Databases] ; ours\n\tshop=Host=db\u{a0}dbname = 'café' ; main\n\n[PgBouncer]\nPool_Mode=Transaction  # quick\nlisten_addr = \"127.0.0.1\"";
    let latin1_comment = [b"; caf\xe9\n", clean.as_bytes()].concat();
    let [bom, cr] =
        [format!("\u{feff}{}", clean.replace('\n', " \r\n")), clean.replace('\n', "\r")].map(String::into_bytes);
    for saved in [bom, cr, utf16, typed.into(), latin1_comment] {
        assert_eq!(Setup::new(&saved).import().toml, expected, "{}", String::from_utf8_lossy(&saved));
    }
}

#[test]
fn a_name_stays_text_in_the_settings_and_on_the_terminal() {
    let name = "a\"] \\ = #\u{1b}[2J\u{7f}\u{202e}";
    let imported = Setup::new(format!("[databases]\n'{name}' = host=h dbname='{name}x'\n'{name}*' = host=h")).import();
    let toml: toml::Table = imported.toml.parse().unwrap();
    assert_eq!(toml["postgres"]["routes"][0]["database"].as_str(), Some(name));
    assert!(!(imported.toml + &imported.notes).contains(['\u{1b}', '\u{7f}', '\u{202e}']));
}
