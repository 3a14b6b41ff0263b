//! A TCP relay that makes the network between riprap and a server fail on demand.

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Instant;

use memchr::memmem;
use tokio::io::{self, AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::{JoinHandle, JoinSet};

use super::within;

struct Network {
    target: SocketAddr,
    silent: bool,
    holding_new: bool,
    refusing: bool,
    delaying: bool,
    /// How many times all connections have been cut.
    cuts: u32,
    /// The connections that arrived before this many pass nothing any more.
    black_holed: usize,
    trigger: Option<Trigger>,
    arrivals: Vec<Instant>,
    round_trips: AtomicUsize,
}

/// What happens to the next request that holds `marker`.
struct Trigger {
    marker: Vec<u8>,
    fault: Fault,
}

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    LoseRequest,
    LoseAnswer,
    Stall,
    Delay,
}

pub struct Relay {
    pub address: SocketAddr,
    network: Arc<watch::Sender<Network>>,
    task: JoinHandle<()>,
}

impl Relay {
    pub async fn to(target: impl Into<SocketAddr>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let network = Arc::new(watch::Sender::new(Network {
            target: target.into(),
            silent: false,
            holding_new: false,
            refusing: false,
            delaying: false,
            cuts: 0,
            black_holed: 0,
            trigger: None,
            arrivals: Vec::new(),
            round_trips: AtomicUsize::new(0),
        }));
        let address = listener.local_addr().unwrap();
        let task = tokio::spawn(accept(listener, network.clone()));
        Self { address, network, task }
    }

    /// Nothing passes, not even a close, until [`Relay::heal`].
    pub fn go_silent(&self) {
        self.network.send_modify(|network| network.silent = true);
    }

    /// New connections are accepted, but go no further until [`Relay::heal`].
    pub fn hold_new_connections(&self) {
        self.network.send_modify(|network| (network.holding_new, network.refusing) = (true, false));
    }

    /// Closes every open connection. New ones work.
    pub fn cut(&self) {
        self.network.send_modify(|network| network.cuts += 1);
    }

    /// Nothing passes on the open connections ever again, not even a close. New ones work.
    pub fn drop_open_connections_silently(&self) {
        self.network.send_modify(|network| network.black_holed = network.arrivals.len());
    }

    /// Closes every open connection, and each new one until [`Relay::heal`].
    pub fn go_down(&self) {
        self.network.send_modify(|network| network.refusing = true);
        self.cut();
    }

    pub fn heal(&self) {
        self.network.send_modify(|network| {
            (network.silent, network.holding_new, network.refusing) = (false, false, false);
        });
    }

    /// Sends new connections to another server, as a moved address would.
    pub fn retarget(&self, target: SocketAddr) {
        self.network.send_modify(|network| network.target = target);
    }

    /// The next request that holds `marker` reaches the server. When its answer starts, the
    /// connection closes instead.
    pub fn lose_answer_to(&self, marker: &str) {
        self.set_trigger(marker, Fault::LoseAnswer);
    }

    /// The connection closes in place of the next request that holds `marker`.
    pub fn lose_request(&self, marker: &str) {
        self.set_trigger(marker, Fault::LoseRequest);
    }

    /// The relay goes silent just before the next request that holds `marker`.
    pub fn go_silent_at(&self, marker: &str) {
        self.set_trigger(marker, Fault::Stall);
    }

    /// At the next request that holds `marker`, only the client's side closes. The server gets the request at
    /// [`Relay::deliver_delayed`].
    pub fn delay_request(&self, marker: &str) {
        self.network.send_modify(|network| network.delaying = true);
        self.set_trigger(marker, Fault::Delay);
    }

    pub fn deliver_delayed(&self) {
        self.network.send_modify(|network| network.delaying = false);
    }

    /// Waits until a request has met the fault that was set for it.
    pub async fn wait_for_fault(&self) {
        let mut network = self.network.subscribe();
        within("the marked request", network.wait_for(|network| network.trigger.is_none())).await.unwrap();
    }

    /// When each connection so far arrived.
    pub fn arrivals(&self) -> Vec<Instant> {
        self.network.borrow().arrivals.clone()
    }

    /// How often a request has followed an answer, on all connections together.
    pub fn round_trips(&self) -> usize {
        self.network.borrow().round_trips.load(Ordering::Relaxed)
    }

    fn set_trigger(&self, marker: &str, fault: Fault) {
        let trigger = Trigger { marker: marker.into(), fault };
        self.network.send_modify(|network| network.trigger = Some(trigger));
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl From<&Relay> for SocketAddr {
    fn from(relay: &Relay) -> Self {
        relay.address
    }
}

async fn accept(listener: TcpListener, network: Arc<watch::Sender<Network>>) {
    let mut links = JoinSet::new();
    while let Ok((client, _)) = listener.accept().await {
        network.send_modify(|network| network.arrivals.push(Instant::now()));
        if network.borrow().refusing {
            continue;
        }
        let (network, cuts) = (network.clone(), network.borrow().cuts);
        let number = network.borrow().arrivals.len();
        links.spawn(async move {
            let mut link = pin!(forward(client, &network));
            tokio::select! {
                biased;
                () = until(&network, |network| network.cuts != cuts) => {}
                () = until(&network, |network| number <= network.black_holed) => std::future::pending().await,
                _ = &mut link => {}
            }
        });
    }
}

async fn forward(mut client: TcpStream, network: &watch::Sender<Network>) -> io::Result<()> {
    until(network, |network| !network.holding_new && !network.silent).await;
    let target = network.borrow().target;
    let mut server = TcpStream::connect(target).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let ((mut from_client, mut to_client), (mut from_server, mut to_server)) = (client.split(), server.split());
    let lose_answer = watch::Sender::new(false);
    let is_answered = AtomicBool::new(false);
    let requests = async {
        let mut buffer = vec![0; 64 * 1024];
        loop {
            let length = from_client.read(&mut buffer).await.unwrap_or(0);
            let fault = take_fault(network, &buffer[..length]);
            until(network, |network| !network.silent).await;
            if length == 0 || fault == Some(Fault::LoseRequest) {
                return Ok(());
            }
            if fault == Some(Fault::Delay) {
                socket2::SockRef::from(from_client.as_ref()).shutdown(std::net::Shutdown::Write)?;
                until(network, |network| !network.delaying).await;
            }
            if fault == Some(Fault::LoseAnswer) {
                lose_answer.send_replace(true);
            }
            if is_answered.swap(false, Ordering::Relaxed) {
                network.borrow().round_trips.fetch_add(1, Ordering::Relaxed);
            }
            to_server.write_all(&buffer[..length]).await?;
        }
    };
    let answers = async {
        let mut buffer = vec![0; 64 * 1024];
        loop {
            let length = from_server.read(&mut buffer).await.unwrap_or(0);
            until(network, |network| !network.silent).await;
            if length == 0 || *lose_answer.borrow() {
                return Ok(());
            }
            is_answered.store(true, Ordering::Relaxed);
            to_client.write_all(&buffer[..length]).await?;
        }
    };
    tokio::select! {
        ended = requests => ended,
        ended = answers => ended,
    }
}

fn take_fault(network: &watch::Sender<Network>, request: &[u8]) -> Option<Fault> {
    let mut fault = None;
    network.send_if_modified(|network| {
        let trigger = network.trigger.take_if(|trigger| memmem::find(request, &trigger.marker).is_some());
        fault = trigger.map(|trigger| trigger.fault);
        network.silent |= fault == Some(Fault::Stall);
        fault.is_some()
    });
    fault
}

async fn until(network: &watch::Sender<Network>, condition: impl FnMut(&Network) -> bool) {
    network.subscribe().wait_for(condition).await.unwrap();
}
