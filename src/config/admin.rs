//! `[admin]`: the HTTP listener for health checks, metrics, status and commands.

use std::net::SocketAddr;

use super::read::Section;
use super::values::ensure_tcp;
use super::{Address, Secret};

#[derive(Clone, Debug)]
pub struct Admin {
    pub listen: SocketAddr,
    pub peers: Vec<Address>,
    pub token: Option<Secret>,
}

impl Admin {
    pub(super) fn read(section: &mut Section) -> Self {
        let admin = Self {
            listen: section.or("listen", ([127, 0, 0, 1], 9930).into()),
            peers: section.or("peers", Vec::new()),
            // A template gives a blank token if its variable is not set.
            token: section.secret("token").filter(|token| !token.expose().trim().is_empty()),
        };
        ensure_tcp(section, "peers", &admin.peers);
        admin
    }
}

impl Default for Admin {
    fn default() -> Self {
        Section::defaults(Self::read)
    }
}
