//! A real HAProxy.

use std::net::SocketAddr;
use std::process::Command;

use nix::sys::signal::Signal;
use tokio::net::TcpStream;

use super::{Folder, Port, Process, wait_until};

/// HAProxy, with a port for each set of `server` options.
pub struct Balancer {
    pub ports: Vec<Port>,
    _process: Process,
    _folder: Folder,
}

impl Balancer {
    pub async fn start(servers: &[(SocketAddr, &str)]) -> Self {
        let (folder, ports) = (Folder::new(), Vec::from_iter(servers.iter().map(|_| Port::reserve())));
        let mut settings =
            "global\n maxconn 50\ndefaults\n timeout connect 1m\n timeout client 1m\n timeout server 1m\n".to_owned();
        for (port, (server, options)) in ports.iter().zip(servers) {
            settings +=
                &format!("listen p{}\n bind {}\n server s {server} {options}\n", port.address().port(), port.address());
        }
        let mut command = Command::new(std::env::var_os("HAPROXY").unwrap_or("/usr/sbin/haproxy".into()));
        command.args(["-db", "-f"]).arg(folder.write("haproxy.cfg", settings));
        let process = Process::spawn(&mut command, &folder.path().join("log"), Signal::SIGKILL);
        for port in &ports {
            wait_until("HAProxy to listen", async || TcpStream::connect(port.address()).await.is_ok()).await;
        }
        Self { ports, _process: process, _folder: folder }
    }
}
