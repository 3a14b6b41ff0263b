//! The listener, and what all of its clients share.

use std::convert::Infallible;
use std::sync::Arc;

use tokio::net::TcpListener;

use super::auth::users_file::{UsersFile, UsersFileError};
use super::client::{self, Shared};
use super::cluster::Dialler;
use super::wire::backend::CancelKey;
use super::wire::startup::ALPN;
use crate::config::{self, TlsMode};
use crate::health::Health;
use crate::net;
use crate::net::tls::{self, TlsError};

#[derive(Debug, thiserror::Error)]
pub enum SetupError {
    #[error(transparent)]
    Tls(#[from] TlsError),
    #[error(transparent)]
    UsersFile(#[from] UsersFileError),
}

#[derive(Clone)]
pub struct Gateway(Arc<Shared>);

impl Gateway {
    /// Reads the files that the settings name, and opens no socket.
    pub fn new(settings: &config::Postgres, health: Arc<Health>) -> Result<Self, SetupError> {
        let acceptor = tls::acceptor(&settings.tls, ALPN)?;
        let allows_plain = matches!(settings.server_tls.mode, TlsMode::Disable | TlsMode::Prefer);
        let dialler = Dialler::new(tls::connector(&settings.server_tls, ALPN)?, allows_plain);
        let users = settings.auth.users_file.as_deref().map(UsersFile::load).transpose()?;
        Ok(Self(Arc::new(Shared::new(settings.clone(), acceptor, dialler, users, health))))
    }

    /// Says whether the client is one of this replica's.
    pub async fn cancel(&self, key: CancelKey) -> bool {
        self.0.roster.cancel(key).await
    }

    pub async fn serve(self, listener: TcpListener) -> Infallible {
        // So that the cluster's metrics exist before its first client does.
        self.0.pools(&self.0.settings.unrouted());
        let serve = |socket, address, stranger| client::serve(self.0.clone(), socket, address, stranger);
        net::accept(listener, serve).await
    }
}
