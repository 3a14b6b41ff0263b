//! A private network namespace, in which a client can have an address that is not loopback.

use std::any::type_name_of_val;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::process::Command;
use std::{env, fs};

use nix::unistd::Uid;

use super::run;

/// From the range for documentation. Only the namespace has it, and the namespace has no route out.
const ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));
/// Names the namespace that the test was started from.
const OUTER: &str = "E2E_OUTER_NAMESPACE";

pub struct Namespace(());

impl Namespace {
    /// Runs `test`, which must be written inside a test function, in a new namespace. The function is run again
    /// there by another process, so that all its threads and servers are inside.
    ///
    /// Without root this takes a user namespace. If the kernel refuses, the test fails with the words of `unshare`.
    pub async fn run(test: impl AsyncFnOnce(Self)) {
        let own = fs::read_link("/proc/self/ns/net").unwrap();
        if let Some(outer) = env::var_os(OUTER) {
            assert_ne!(own, outer, "the test is not in a namespace of its own");
            return test(Self(())).await;
        }
        let path = type_name_of_val(&test).split("::").skip(1).take_while(|part| !part.starts_with('{'));
        let mut command = Command::new("unshare");
        if !Uid::effective().is_root() {
            // The user stays the same, because Postgres refuses to run as root.
            command.args(["--user", "--map-current-user", "--keep-caps"]);
        }
        let script =
            format!(r#"PATH=$PATH:/usr/sbin:/sbin; ip link set lo up && ip address add {ADDRESS} dev lo && exec "$@""#);
        command.args(["--net", "sh", "-c", &script, "sh"]).arg(env::current_exe().unwrap());
        let output = run(command.args(["--exact", &Vec::from_iter(path).join("::")]).env(OUTER, own)).await;
        assert!(output.contains(" 1 passed;"), "{output}");
    }

    /// Another way to a listener on all addresses. A client that connects there also comes from there.
    pub fn remote(&self, listener: SocketAddr) -> SocketAddr {
        SocketAddr::new(ADDRESS, listener.port())
    }
}
