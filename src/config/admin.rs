//! `[admin]`: the HTTP listener for health checks, metrics, status and commands.

use std::net::SocketAddr;

use super::read::Section;
use super::{Address, Secret};

#[derive(Clone, Debug)]
pub struct Admin {
    pub listen: SocketAddr,
    pub peers: Vec<Address>,
    pub token: Option<Secret>,
}

impl Admin {
    pub(super) fn read(section: &mut Section) -> Self {
        Self {
            listen: section.or("listen", ([127, 0, 0, 1], 9930).into()),
            peers: section.or("peers", Vec::new()),
            token: section.secret("token"),
        }
    }
}

impl Default for Admin {
    fn default() -> Self {
        Section::defaults(Self::read)
    }
}
