//! A name with several addresses against model servers, and replicas that meet two primaries in any order.

use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::Relaxed};

use fastrand::Rng;
use memchr::memmem;
use tokio::io::{self, AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;

use super::choice::{Choice, Timeline};
use super::*;
use crate::net::Buffer;
use crate::postgres::auth::Credential;
use crate::postgres::wire::backend::{self, DATA_ROW, Status, auth};
use crate::postgres::wire::startup::Startup;
use crate::postgres::wire::write;

/// Answers riprap's login queries, and nothing else.
struct Server {
    addresses: [ServerAddress; 2],
    system: &'static str,
    /// 0 while it is a standby.
    timeline: AtomicU32,
    hangs_logins: AtomicBool,
    logins: AtomicUsize,
}

impl Server {
    async fn start(system: &'static str, timeline: u32) -> Arc<Self> {
        let listeners =
            [TcpListener::bind("127.0.0.1:0").await.unwrap(), TcpListener::bind("127.0.0.1:0").await.unwrap()];
        let addresses = listeners.each_ref().map(|listener| listener.local_addr().unwrap().into());
        let (hangs_logins, logins) = Default::default();
        let server = Arc::new(Self { addresses, system, timeline: timeline.into(), hangs_logins, logins });
        for listener in listeners {
            let server = server.clone();
            tokio::spawn(async move {
                while let Ok((socket, _)) = listener.accept().await {
                    tokio::spawn(server.clone().serve(socket));
                }
            });
        }
        server
    }

    async fn serve(self: Arc<Self>, mut socket: TcpStream) -> io::Result<()> {
        let is_tls_request = read_body(&mut socket).await?.len() == 4;
        if is_tls_request {
            return socket.write_all(b"N").await;
        }
        self.logins.fetch_add(1, Relaxed);
        if self.hangs_logins.load(Relaxed) {
            std::future::pending::<()>().await;
        }
        let mut out = Buffer::default();
        backend::authentication(&mut out, auth::OK, &[]);
        loop {
            Status::Idle.write(&mut out);
            socket.write_all(&std::mem::take(&mut out)).await?;
            if socket.read_u8().await? != b'Q' {
                return Ok(());
            }
            let (sql, timeline) = (read_body(&mut socket).await?, self.timeline.load(Relaxed));
            let asks = |name: &str| memmem::find(&sql, name.as_bytes()).is_some();
            let row = if asks("pg_postmaster_start_time") {
                vec![if timeline == 0 { "t" } else { "f" }.into(), self.addresses[0].to_string()]
            } else if asks("pg_walfile_name") {
                vec![format!("{timeline:08X}")]
            } else if asks("system_identifier") {
                vec![self.system.into()]
            } else {
                continue;
            };
            let field = |value: &String| [&(value.len() as u32).to_be_bytes(), value.as_bytes()].concat();
            write(
                &mut out,
                DATA_ROW,
                &[&(row.len() as u16).to_be_bytes(), &row.iter().flat_map(field).collect::<Vec<_>>()],
            );
        }
    }
}

async fn read_body(socket: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut body = vec![0; socket.read_u32().await? as usize - 4];
    socket.read_exact(&mut body).await.map(|_| body)
}

/// A cluster of one name, and the addresses that the name has.
struct Name {
    cluster: Cluster,
    login: Arc<Login>,
    addresses: Arc<Mutex<Vec<ServerAddress>>>,
}

impl Name {
    fn new(addresses: &[ServerAddress]) -> Self {
        let servers = vec![Address { host: "db".into(), port: 1 }];
        let route = Route { servers, connect_timeout: Duration::from_secs(9).into(), ..Route::default() };
        let addresses = Arc::new(Mutex::new(addresses.to_vec()));
        let shared = addresses.clone();
        let cluster = Cluster::new(
            &route,
            Arc::new(Dialler::resolving(move || shared.lock().clone())),
            Health::new(),
            &Histories::default(),
        );
        let login = Login { startup: Startup::default(), credential: Credential::None, route, depth: Depth::Nothing };
        Self { cluster, login: Arc::new(login), addresses }
    }

    async fn connect(&self) -> Connection {
        self.cluster.connect(&self.login).await.unwrap()
    }

    async fn check(&self) {
        self.cluster.finder.check(0, Some(&self.login)).await;
    }
}

async fn assert_ended(mut connection: Connection) {
    let read = timeout(Duration::from_secs(30), connection.stream.receive(&mut Buffer::default())).await;
    assert!(matches!(read, Ok(Err(_))));
}

#[tokio::test]
async fn a_promotion_is_found_at_any_address_of_a_name() {
    let (old, new) = (Server::start("a", 1).await, Server::start("a", 0).await);
    let addresses = [old.addresses[0], new.addresses[0]];
    let name = Name::new(&addresses);
    let before = name.connect().await;
    assert_eq!(before.peer.address, addresses[0]);

    new.timeline.store(2, Relaxed);
    name.check().await;
    assert_ended(before).await;
    assert_eq!(name.connect().await.peer.address, addresses[1]);
    assert_eq!(Name::new(&addresses).connect().await.peer.address, addresses[1]);

    *name.addresses.lock() = vec![addresses[0]];
    assert!(name.cluster.connect(&name.login).await.is_err());
}

#[tokio::test]
async fn a_name_that_moves_to_a_rebuilt_system_is_followed_whatever_its_timeline() {
    let (old, rebuilt) = (Server::start("a", 7).await, Server::start("b", 1).await);
    let name = Name::new(&old.addresses[..1]);
    let before = name.connect().await;
    *name.addresses.lock() = vec![rebuilt.addresses[0]];
    name.check().await;
    assert_ended(before).await;
    assert_eq!(name.connect().await.peer.address, rebuilt.addresses[0]);
}

#[tokio::test]
async fn a_server_with_two_addresses_gets_one_login_for_each_check() {
    let server = Server::start("a", 1).await;
    let name = Name::new(&server.addresses);
    let _open = name.connect().await;
    let before = server.logins.load(Relaxed);
    name.check().await;
    assert_eq!(server.logins.load(Relaxed), before + 1);
}

#[tokio::test]
async fn a_login_that_hangs_on_the_old_primary_starts_again_on_the_new_one() {
    let (old, new) = (Server::start("a", 1).await, Server::start("a", 2).await);
    let name = Name::new(&old.addresses[..1]);
    name.connect().await;
    old.hangs_logins.store(true, Relaxed);
    let promote = async {
        while name.cluster.hung_logins().is_empty() {
            sleep(Duration::from_millis(10)).await;
        }
        assert!(!name.cluster.monitor.is_down());
        *name.addresses.lock() = vec![new.addresses[0]];
        name.check().await;
    };
    let both = async { tokio::join!(name.cluster.connect_patiently(&name.login, 1), promote).0.unwrap() };
    assert_eq!(timeout(Duration::from_secs(30), both).await.unwrap().peer.address, new.addresses[0]);
}

/// Former primaries run on or restart as primaries, and each search reaches some of the servers.
#[test]
fn simulation_of_replicas_that_never_go_back_and_agree_once_they_reach_every_server() {
    crate::seeds::each(300, |seed| {
        let mut rng = Rng::with_seed(seed);
        let primary = |index: usize, started: u8, system: u8, id| Identity {
            index,
            address: ServerAddress::Tcp(([127, 0, 0, 1], index as u16).into()),
            started: Some([started].into()),
            timeline: Some(Timeline { system: [system].into(), id }),
        };
        let timeline = |choice: &Choice| choice.identity().and_then(|it| it.timeline.as_ref()).map(|it| it.id);
        let search = |choice: &mut Choice, found: Vec<&Identity>| {
            let before = timeline(choice);
            if let Some(best) = choice.best(found.iter().copied()) {
                choice.adopt(found[best]);
            }
            assert!(timeline(choice) >= before, "a replica has gone back");
        };
        let (mut servers, mut newest) = ([Some(primary(0, 0, 1, 1)), None, None], 1);
        let mut replicas: [Choice; 2] = Default::default();
        for step in 1..100 {
            let index = rng.usize(..3);
            match rng.u8(..10) {
                0 => {
                    newest += 1;
                    servers[index] = Some(primary(index, step, 1, newest));
                }
                1 => servers[index].iter_mut().for_each(|server| server.started = Some([step].into())),
                2 => replicas[index % 2] = Choice::default(),
                _ => search(&mut replicas[index % 2], servers.iter().flatten().filter(|_| rng.bool()).collect()),
            }
        }
        for replica in &mut replicas {
            let mut found: Vec<_> = servers.iter().flatten().collect();
            rng.shuffle(&mut found);
            search(replica, found);
            assert_eq!(timeline(replica), Some(newest));
        }
    });
}
