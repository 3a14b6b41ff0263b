//! Which clients an HBA file matches, and what becomes of a file that riprap cannot enforce.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use crate::cli::{finish, riprap};
use crate::harness::{Certificate, Database, Folder, Login, Postgres, Riprap, Tls};

const ROLES: &str = r#"CREATE ROLE staff; CREATE ROLE app IN ROLE staff; CREATE ROLE ann NOINHERIT IN ROLE app;
    CREATE ROLE "all" SUPERUSER; CREATE ROLE lookup LOGIN PASSWORD 'lookup'"#;

/// `NAMES` and `MORE` are files. Each `ok` asks for a password.
const FILES: [&str; 9] = [
    "hostssl app all 127.0.0.1/32 reject\nhostnossl all app,ann 127.0.0.0 255.255.255.0 ok\nhostssl all \"all\" all ok",
    "host sameuser all all ok # its own\nhost replication ann 127.9.9.2 255.0.0.255 ok\nhost \"replication\" all ::/0 ok",
    "host \"replication\",\"a b\" all 0.0.0.0/0 ok\nhost replication app, ann 127.0.0.3/31 reject",
    "# host all all all reject \\\nhost all all all reject\nhost app \\\n  @NAMES 127.0.0.1/8 ok",
    "host all +app 127.0.0.2/32 reject\nhost all,replication +staff all ok",
    "host samerole all all ok\nhost samegroup,replication +absent,+nobody all ok",
    "host app all samehost ok\nhost all ann samenet ok",
    "hostgssenc all all all reject\nhostnogssenc a\"p\"p all all ok\nlocal all all reject",
    "host all ann 127.0.0.2/32 ok\nhost all,replication all 127.0.0.2/32 reject\nhost all app LOCALHOST ok",
];

/// Files that Postgres reads since version 16.
const NEWER_FILES: [&str; 2] = [
    "host \"/^a[p ]{1,2}\" /n$ all ok\nhost /. /^a.+p all reject",
    "include_if_exists absent\ninclude MORE\nhost all ann all ok",
];

/// For each kind of client: the error, or that it is asked for a password.
async fn answers(address: SocketAddr, certificate: &Certificate) -> Vec<String> {
    let mut answers = Vec::new();
    for user in ["app", "ann", "all", "nobody"] {
        let to = |database| Login::new(address, user, "", database);
        let replicating = |kind| to("app").param("replication", kind);
        for login in [to("app"), to("a b"), to("replication"), replicating("true"), replicating("database")] {
            for login in [login.clone().source([127, 0, 0, 2]), login.clone().tls(Tls::Requested, certificate), login] {
                let mut wire = login.open().await;
                wire.send([login.startup()]).await;
                let first = wire.next().await.unwrap();
                let error = (first.tag == 'E').then(|| first.fields());
                answers.push(error.map_or("asked".into(), |it| format!("{} {}", it.code(), it.message())));
            }
        }
    }
    answers
}

#[tokio::test]
async fn clients_get_the_answers_that_postgres_gives_them() {
    let (certificate, folder) = (Certificate::new("localhost"), Folder::new());
    let server = Postgres::with_tls(&certificate).await;
    let mut admin = server.admin().await;
    admin.run(ROLES).await;
    let version: u32 = admin.value("SHOW server_version_num").await.parse().unwrap();
    let is_newer = version >= 160_000;
    // Postgres 13 describes the client in other words, so only the SQLSTATE and the kind of refusal are compared.
    let wording =
        |answer: &str| Vec::from_iter(answer.split(' ').take(if version < 140_000 { 3 } else { usize::MAX })).join(" ");
    for (name, text) in [("NAMES", "ann # first\n\"all\", absent\n"), ("MORE", "hostssl all all all reject\n")] {
        server.write(name, text);
        folder.write(name, text);
    }
    let files = FILES.iter().chain(NEWER_FILES.iter().filter(|_| is_newer));
    // A backslash continues a line since version 14.
    let files = files.filter(|rules| version >= 140_000 || !rules.contains('\\'));
    let mut cases = Vec::new();
    for rules in files.map(|rules| rules.replace(" ok", " scram-sha-256")) {
        server.set_hba(&rules).await;
        cases.push((rules, answers(server.address(), &certificate).await));
    }

    server.set_hba("host all all 127.0.0.1/32 scram-sha-256").await;
    let file = folder.write("pg_hba.conf", &cases[0].0);
    let settings = format!(
        "[postgres.auth]\nhba_file = {file:?}\nmethod = 'scram'\nauth_user = 'lookup'\nauth_password = 'lookup'\n\
         auth_database = 'postgres'\nauth_query = 'SELECT $1::text, NULL'\n{}",
        crate::gateway::tls::serving(&certificate, &folder)
    );
    let riprap = Riprap::start(server.address(), &settings).await;
    for (rules, expected) in cases {
        assert!(expected.iter().any(|it| it == "asked") && BTreeSet::from_iter(&expected).len() > 1, "{rules}");
        folder.write("pg_hba.conf", &rules);
        riprap.reload(&settings).await;
        for (answer, expected) in answers(riprap.address, &certificate).await.iter().zip(&expected) {
            assert_eq!(wording(answer), wording(expected), "under\n{rules}");
        }
    }
}

#[tokio::test]
async fn a_reload_applies_to_a_warm_pool_unless_a_rule_is_bad() {
    let (db, folder) = (Database::shared().await, Folder::new());
    let settings =
        format!("auth.login_cache = '1h'\nauth.hba_file = {:?}", folder.write("hba", "host all all all md5"));
    let proxy = Riprap::start(&db, &settings).await;
    let mut earlier = db.via(&proxy).wire().await;

    folder.write("hba", "host all all all reject\n\nhost all all all ldap ldapserver=directory");
    let (status, body) = proxy.request("POST", "/reload").await;
    assert!(status != 200 && body.contains("hba, line 3"), "{body}");
    db.via(&proxy).wire().await.assert_usable().await;

    folder.write("hba", "host all all all reject");
    proxy.reload(&settings).await;
    assert_eq!(db.via(&proxy).refusal().await.assert_fatal("28000").tags(), "E");
    earlier.assert_usable().await;
}

#[tokio::test]
async fn a_rule_that_needs_a_missing_setting_stops_check_and_run() {
    let folder = Folder::new();
    let settings = "[postgres]\nlisten = '127.0.0.1:0'\nservers = ['127.0.0.1:1']\nauth.hba_file = 'hba'";
    let settings = folder.write("proxy.toml", settings);
    for (rule, fix) in [("hostssl all all all cert", "client_ca"), ("host all +staff all md5", "auth_user")] {
        folder.write("hba", format!("local all all peer\n{rule}"));
        for command in ["check", "run"] {
            let (code, output) = finish(riprap(&[command]).arg("--config").arg(&settings)).await;
            assert!(code != 0 && output.contains("hba, line 2") && output.contains(fix), "{output}");
        }
    }
}

#[tokio::test]
async fn membership_is_read_at_each_login_and_remembered_through_an_outage() {
    let mut server = Postgres::new().await;
    let db = server.database().await;
    db.admin().await.run(format!("{ROLES}; ALTER ROLE {} REPLICATION", db.user)).await;
    let settings =
        "auth = { hba = ['host all,replication +staff all md5'], auth_user = 'lookup', auth_password = 'lookup' }";
    let riprap = Riprap::start(&db, settings).await;
    db.via(&riprap).refusal().await.assert_fatal("28000");
    db.admin().await.run(format!("GRANT app TO {}", db.user)).await;
    db.via(&riprap).database("absent").param("replication", "true").wire().await;
    db.via(&riprap).wire().await.assert_usable().await;

    server.stop().await;
    let mut client = db.via(&riprap).wire().await;
    server.start().await;
    client.assert_usable().await;
    db.admin().await.run(format!("REVOKE app FROM {}", db.user)).await;
    db.via(&riprap).refusal().await.assert_fatal("28000");
}

#[tokio::test]
async fn the_rules_apply_to_the_console() {
    let db = Database::shared().await;
    let riprap =
        Riprap::start(&db, "auth.hba = ['host riprap ops all md5']\n[admin]\ntoken = 'a-token-of-some-length'").await;
    let console = db.via(&riprap).database("riprap").password("a-token-of-some-length");
    assert_eq!(console.refusal().await.assert_fatal("28000").tags(), "E");
    console.user("ops").wire().await;
}
