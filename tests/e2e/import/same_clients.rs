//! riprap takes the place of a real PgBouncer behind HAProxy, and the clients do not change.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use nix::sys::signal::Signal;
use nix::unistd::Uid;
use tokio::net::TcpStream;

use super::{SECRET, Setup};
use crate::harness::{Balancer, Certificate, Login, Port, Postgres, Process, Riprap, Tls, wait_until};

const HBA: &str = "
# TYPE     DATABASE       USER     ADDRESS       METHOD
local      shop           cron                   trust
local      shop,shop_v2   app                    scram-sha-256
host       all            banned   127.0.0.0/8   reject
hostssl    shop,unlisted  all      127.0.0.1/32  md5
hostssl    reports        viewer   127.0.0.1 255.255.255.255  scram-sha-256
hostnossl  shop           legacy   127.0.0.1/32  md5
host       all            all      192.0.2.0/24  trust
";

/// Who the client is on the server, or `None` if it is refused.
async fn outcome(login: &Login) -> Option<String> {
    let mut client = login.attempt().await.ok()?;
    Some(
        client
            .value("SELECT session_user || ' in ' || current_database() || ' at ' || current_setting('timezone')")
            .await,
    )
}

async fn outcomes(logins: &[Login]) -> Vec<Option<String>> {
    let mut all = Vec::new();
    for login in logins {
        all.push(outcome(login).await);
    }
    all
}

#[tokio::test]
async fn the_same_clients_are_let_in_and_refused_after_the_import() {
    let (server, port, certificate) =
        (Postgres::with("timezone = UTC").await, Port::reserve(), Certificate::new("localhost"));
    server.set_hba("host all all 127.0.0.1/32 md5").await;
    let mut admin = server.admin().await;
    admin.run("CREATE DATABASE shop_v2").await;
    let mut users = format!("\"viewer\" \"{SECRET}\"\n");
    for (user, encryption, is_hashed) in [
        ("app", "scram-sha-256", true),
        ("legacy", "md5", true),
        ("cron", "scram-sha-256", false),
        ("banned", "scram-sha-256", false),
    ] {
        admin
            .run(format!("SET password_encryption = '{encryption}'; CREATE ROLE {user} LOGIN PASSWORD '{SECRET}'"))
            .await;
        let hash = admin.value(format!("SELECT rolpassword FROM pg_authid WHERE rolname = '{user}'")).await;
        users += &format!("\"{user}\" \"{}\"\n", if is_hashed { &hash } else { SECRET });
    }
    admin
        .run(format!("CREATE ROLE stranger LOGIN PASSWORD '{SECRET}'; CREATE ROLE analyst LOGIN PASSWORD '{SECRET}-2'"))
        .await;
    admin.run("CREATE DATABASE unlisted").await;

    let at = format!("host=127.0.0.1 port={} dbname=shop_v2", server.address().port());
    let databases =
        format!("shop = {at}\nreports = {at} user=analyst password={SECRET}-2 timezone=Asia/Tokyo pool_mode=session\n");
    let setup = Setup::new("").with("databases.ini", databases).with("users", users).with("hba", HBA);
    let ini = format!(
        "[databases]\n%include databases.ini\n[users]\ncron = pool_mode=session\n[pgbouncer]\n\
         listen_addr = 127.0.0.1\nlisten_port = {}\nunix_socket_dir = {}\npool_mode = transaction\n\
         auth_type = hba\nauth_hba_file = hba\nauth_file = users\n\
         client_tls_sslmode = prefer\nclient_tls_cert_file = crt\nclient_tls_key_file = key\n",
        port.address().port(),
        setup.0.path().display(),
    );
    let setup = setup.with("pgbouncer.ini", ini).with("crt", &certificate.cert_pem).with("key", &certificate.key_pem);
    fs::set_permissions(setup.0.path(), Permissions::from_mode(0o777)).unwrap();

    let mut command = Command::new(std::env::var_os("PGBOUNCER").unwrap_or("/usr/sbin/pgbouncer".into()));
    command
        .args(Uid::effective().is_root().then_some("--user=postgres"))
        .arg("pgbouncer.ini")
        .current_dir(setup.0.path());
    let pgbouncer = Process::spawn(&mut command, setup.path("log").as_ref(), Signal::SIGKILL);
    let socket = setup.0.path().join(format!(".s.PGSQL.{}", port.address().port()));
    wait_until("PgBouncer to listen", async || socket.exists() && TcpStream::connect(port.address()).await.is_ok())
        .await;
    let balancer = Balancer::start(&[(port.address(), "")]).await;

    let mut logins = Vec::new();
    for user in ["app", "legacy", "cron", "viewer", "banned", "stranger"] {
        for (database, password) in
            [("shop", SECRET), ("shop", "wrong"), ("reports", SECRET), ("unlisted", SECRET), ("shop_v2", SECRET)]
        {
            let login = Login::new(balancer.ports[0].address(), user, password, database);
            // The server has no such role, which PgBouncer takes long to say.
            if (user, database) != ("viewer", "shop") {
                logins.extend([
                    login.clone().tls(Tls::Requested, &certificate),
                    login.clone().socket(socket.clone()),
                    login,
                ]);
            }
        }
    }
    let before = outcomes(&logins).await;
    let admitted: Vec<_> = before.iter().flatten().map(String::as_str).collect();
    let (shop, reports) = (|user| format!("{user} in shop_v2 at UTC"), "analyst in shop_v2 at Asia/Tokyo".to_owned());
    let [app, legacy, cron] = ["app", "legacy", "cron"].map(shop);
    assert_eq!(admitted, [&app, &app, &legacy, &legacy, &cron, &cron, &cron, &reports].map(String::as_str));

    let imported = setup.import_from("/".as_ref(), &["--secrets", &setup.path("secrets")]);
    imported.assert_notes("to do", "").assert_notes("dropped", "");
    drop(pgbouncer);
    let _riprap = Riprap::start(server.address(), imported.toml.split_once("[postgres]\n").unwrap().1).await;
    assert_eq!(outcomes(&logins).await, before);
}
