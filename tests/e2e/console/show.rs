//! What the `SHOW` commands say.

use std::process::Command;

use nix::sys::signal::Signal;
use nix::unistd::Uid;
use tokio::net::TcpStream;

use super::{Fixture, TOKEN, columns, named, show};
use crate::harness::frontend::{bind, execute, parse, sync};
use crate::harness::{Database, Folder, Login, Port, Process, wait_until};

#[tokio::test]
async fn every_column_of_a_real_pgbouncer_is_there_in_its_order() {
    let (fixture, folder, port) = (Fixture::new("").await, Folder::new(), Port::reserve());
    let settings = format!(
        "[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {}\nunix_socket_dir =\nauth_type = any\n{}",
        port.address().port(),
        if Uid::effective().is_root() { "user = nobody\n" } else { "" }
    );
    let mut pgbouncer = Command::new(std::env::var("PGBOUNCER").unwrap_or("/usr/sbin/pgbouncer".into()));
    pgbouncer.arg(folder.write("pgbouncer.ini", settings));
    let _pgbouncer = Process::spawn(&mut pgbouncer, &folder.path().join("log"), Signal::SIGKILL);
    wait_until("PgBouncer to listen", async || TcpStream::connect(port.address()).await.is_ok()).await;
    let mut theirs = Login::new(port.address(), "pgbouncer", "", "pgbouncer").wire().await;

    let (mut ours, mut client) = (fixture.console().await, fixture.client("app").await);
    client.assert_usable().await;
    for what in
        "POOLS STATS STATS_TOTALS STATS_AVERAGES TOTALS CLIENTS SERVERS DATABASES USERS LISTS CONFIG VERSION".split(' ')
    {
        let (expected, actual) = (theirs.run(format!("SHOW {what}")).await, ours.run(format!("SHOW {what}")).await);
        assert!(!actual.rows().is_empty(), "{what}");
        let mut rest = columns(&actual).into_iter();
        for column in columns(&expected) {
            let column = if (what, &*column) == ("DATABASES", "reserve_pool_size") { "reserve_pool" } else { &column };
            assert!(rest.any(|own| own == column), "SHOW {what} lacks {column}");
        }
    }
    for (what, column) in [("LISTS", "list"), ("TOTALS", "name")] {
        let own = show(&mut ours, what, column).await;
        show(&mut theirs, what, column).await.iter().for_each(|name| assert!(own.contains(name), "{name}"));
    }
}

#[tokio::test]
async fn a_full_pool_shows_its_holders_first_and_their_server_connections() {
    let fixture = Fixture::new("max_connections = 2\nconnect_timeout = '10m'").await;
    let (mut console, _idle) = (fixture.console().await, fixture.client("idle").await);
    let (mut second, mut first) = (fixture.client("second").await, fixture.client("first").await);
    let mut late = fixture.client("late").await;
    first.run("BEGIN").await;
    let backend = first.backend().await;
    first.run("SELECT 'private', pg_sleep(0.01)").await;
    second.run("CREATE TEMP TABLE pin (n int)").await;
    late.start("SELECT 1").await;
    fixture.riprap.wait_for_waiters(1).await;

    let (database, user) = (&fixture.db.name, &fixture.db.user);
    let counts = "database user cl_active cl_waiting sv_active sv_idle cl_pinned pool_size pool_mode";
    assert_eq!(show(&mut console, "POOLS", counts).await, [format!("{database} {user} 3 1 2 0 1 2 transaction")]);
    assert_ne!(show(&mut console, "POOLS", "maxwait maxwait_us").await, ["0 0"]);
    assert_eq!(
        show(&mut console, "CLIENTS", "application_name state activity").await,
        ["first active idle_in_transaction", "second active pinned", "late waiting waiting", "idle idle idle"]
    );
    assert_eq!(show(&mut console, "HOLDERS", "application_name").await, ["first", "second"]);
    let client = named(&console.run("SHOW CLIENTS").await).remove(0);
    assert!(client["statement"].contains("pg_sleep") && !client["statement"].contains("private"), "{client:?}");
    let server = format!("{backend} active first {} {} {}", client["link"], client["ptr"], fixture.db.address.port());
    let servers = show(&mut console, "SERVERS", "remote_pid state application_name ptr link port").await;
    assert!(servers.len() == 2 && servers.contains(&server), "{servers:?}");
    let counts = "name host pool_size current_connections current_client_connections paused";
    assert_eq!(show(&mut console, "DATABASES", counts).await, [format!("{database} 127.0.0.1 2 2 4 0")]);
    let lists = show(&mut console, "LISTS", "list items").await;
    for line in ["databases 1", "users 1", "pools 1", "used_clients 4", "used_servers 2", "login_clients 0"] {
        assert!(lists.contains(&line.into()), "{line} in {lists:?}");
    }
}

#[tokio::test]
async fn stats_count_as_pgbouncer_does_and_leave_out_names_that_did_not_log_in() {
    let fixture = Fixture::new("").await;
    let (mut console, mut client) = (fixture.console().await, fixture.client("app").await);
    fixture.db.via(&fixture.riprap).database("invented").refusal().await;
    for sql in ["BEGIN", "SELECT pg_sleep(0.05)", "COMMIT"] {
        client.run(sql).await;
    }
    client
        .request([parse("s", "SELECT 1"), bind("", "s", &[]), execute(""), bind("", "s", &[]), execute(""), sync()])
        .await
        .ok();
    let counts = ["xact", "query", "server_assignment", "client_parse", "server_parse", "bind"];
    let counts = counts.map(|name| format!("total_{name}_count")).join(" ");
    assert_eq!(show(&mut console, "STATS", &counts).await, ["2 4 2 1 1 2"]);
    let stats = named(&console.run("SHOW STATS").await).remove(0);
    let figure = |name: &str| stats[name].parse::<u64>().unwrap();
    assert!(50_000 <= figure("total_query_time") && figure("total_query_time") <= figure("total_xact_time"));
    assert_eq!(figure("avg_xact_time"), figure("total_xact_time") / 2);
    assert!(figure("avg_sent") > 0 && figure("total_wait_time") > 0, "{stats:?}");
}

#[tokio::test]
async fn config_has_the_settings_and_no_secret() {
    let fixture = Fixture::new(
        "max_clients = 9\nquery_timeout = '90s'
         [postgres.auth]\nauth_user = 'lookup'\nauth_password = 'hush-1'
         [dependencies.billing]\nprobe = 'http://127.0.0.1:1/hush-2?key=hush-3'\nbearer_token = 'hush-4'",
    )
    .await;
    let config = show(&mut fixture.console().await, "CONFIG", "key value default changeable").await;
    for line in [
        "max_client_conn 9 10000 yes",
        "postgres.max_clients 9 10000 yes",
        "admin.listen 127.0.0.1:0 127.0.0.1:9930 no",
        "query_timeout 90 ",
        "admin.token <hidden> ",
    ] {
        assert!(config.iter().any(|row| row.starts_with(line)), "{line} in {config:#?}");
    }
    assert!(!config.concat().contains("hush") && !config.concat().contains(TOKEN), "{config:#?}");
}

#[tokio::test]
async fn an_alias_shows_the_servers_names_and_the_console_needs_no_route() {
    let (db, folder) = (Database::shared().await, Folder::new());
    let (database, user) = (&db.name, &db.user);
    let users = folder.write("users.txt", "\"web\" \"pw\"\n");
    let fixture = Fixture::new(&format!(
        "require_route = true\n[postgres.auth]\nmethod = 'scram'\nusers_file = {users:?}
         [[postgres.routes]]\ndatabase = 'shop'\nserver_database = '{database}'\nmin_connections = 1
         server_user = '{user}'\nserver_password = '{}'",
        db.password
    ))
    .await;
    let mut console = fixture.console().await;
    let columns = "name database force_user min_pool_size";
    assert_eq!(show(&mut console, "DATABASES", columns).await, [format!("shop {database} {user} 1")]);
    let mut client = Login::new(fixture.riprap.address, "web", "pw", "shop").wire().await;
    client.hold_connection().await;
    assert_eq!(show(&mut console, "CLIENTS", "user database").await, ["web shop"]);
    assert!(show(&mut console, "SERVERS", "user database state").await.contains(&format!("{user} shop active")));
    assert!(!show(&mut console, "CONFIG", "value").await.contains(&db.password));
}
