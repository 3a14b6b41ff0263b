//! Opens the listeners that the settings name: from systemd, from a running riprap, or anew.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use tracing::info;

use crate::config::{Listen, Settings};
use crate::net::takeover::Predecessor;
use crate::net::{Access, Activated, Listener, ListenerId};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Service {
    Postgres,
    Amqp,
    Admin,
}

impl Service {
    fn name(self) -> &'static str {
        match self {
            Self::Postgres => "postgres",
            Self::Amqp => "amqp",
            Self::Admin => "admin",
        }
    }
}

#[derive(Debug)]
pub struct ListenError {
    /// What could not be done.
    pub action: String,
    pub cause: String,
}

impl ListenError {
    fn new(action: impl ToString, cause: impl ToString) -> Self {
        Self { action: action.to_string(), cause: cause.to_string() }
    }

    fn bind(address: impl std::fmt::Display, service: Service, error: &io::Error) -> Self {
        let is_in_use = error.kind() == ErrorKind::AddrInUse;
        let hint = if is_in_use { "; `riprap run --takeover` replaces a riprap that has the same address" } else { "" };
        Self::new(format!("listen on {address} ({}.listen)", service.name()), format!("{error}{hint}"))
    }
}

/// Dropping it before it is served leaves a predecessor as it was.
#[derive(Default)]
pub struct Listeners {
    open: Vec<(Service, Arc<Listener>)>,
    predecessor: Option<Predecessor>,
}

impl Listeners {
    pub async fn open(settings: &Settings, activated: Vec<Activated>, takes_over: bool) -> Result<Self, ListenError> {
        let services = [
            settings.postgres.as_ref().map(|it| (Service::Postgres, it.listen.clone())),
            settings.amqp.as_ref().map(|it| (Service::Amqp, it.listen.into())),
            settings.admin.as_ref().map(|it| (Service::Admin, it.listen.into())),
        ];
        let (services, mut listeners) = (Vec::from_iter(services.into_iter().flatten()), Self::default());
        for socket in activated {
            listeners
                .open
                .push(assign(socket, &services).map_err(|why| ListenError::new("use systemd's sockets", why))?);
        }
        if takes_over {
            let found = Predecessor::find(&listeners.client_ids(&services)).await;
            listeners.predecessor = found.map_err(|why| ListenError::new("take over from the running riprap", why))?;
            if listeners.predecessor.is_none() {
                info!("found no riprap to take over from");
            }
        }
        for (service, listen) in &services {
            listeners.open_tcp(*service, listen)?;
        }
        // Last, since this changes the permissions of a predecessor's files.
        if let Some(postgres) = &settings.postgres {
            let access = Access::new(postgres.socket_mode.0, postgres.socket_group.as_deref());
            listeners.open_unix(
                &postgres.listen,
                access.map_err(|why| ListenError::new("use postgres.socket_group", why))?,
            )?;
        }
        Ok(listeners)
    }

    /// What a predecessor is known by. The admin port counts only where there is no other, since an unrelated riprap
    /// may have it by default.
    fn client_ids(&self, services: &[(Service, Listen)]) -> Vec<ListenerId> {
        let mut ids = Vec::new();
        for (service, listen) in services.iter().filter(|it| it.0 != Service::Admin || services.len() == 1) {
            let activated = self.of(*service);
            ids.extend(activated.iter().map(|listener| listener.id().clone()));
            if activated.is_empty() {
                ids.extend(listen.tcp().map(ListenerId::of_address));
                ids.extend(listen.unix(None).flatten().filter_map(|path| ListenerId::of_file(path.as_ref())));
            }
        }
        ids
    }

    /// A service that has sockets from systemd opens no port of its own.
    fn open_tcp(&mut self, service: Service, listen: &Listen) -> Result<(), ListenError> {
        if !self.of(service).is_empty() {
            return Ok(());
        }
        for address in listen.tcp() {
            let leaves_ipv4 = listen.tcp().any(|other| other.is_ipv4() && other.port() == address.port());
            let taken = self.take(Some(ListenerId::of_address(address)));
            let listener = taken.map_or_else(|| Listener::tcp(address, leaves_ipv4), Ok);
            self.open.push((service, listener.map_err(|error| ListenError::bind(address, service, &error))?.into()));
        }
        Ok(())
    }

    fn open_unix(&mut self, listen: &Listen, access: Access) -> Result<(), ListenError> {
        let (service, open) = (Service::Postgres, self.of(Service::Postgres));
        if open.iter().any(|listener| listener.tcp_address().is_none()) {
            return Ok(());
        }
        for path in listen.unix(open.iter().find_map(|it| it.tcp_address()).map(|it| it.port())) {
            let path = path.map_err(|why| ListenError::new("use postgres.listen", why))?;
            let file: &Path = path.as_ref();
            let listener = match self.take(ListenerId::of_file(file)) {
                Some(listener) => listener.set_access(access).map(|()| listener),
                None => Listener::unix(file, access),
            };
            self.open.push((service, listener.map_err(|error| ListenError::bind(path, service, &error))?.into()));
        }
        Ok(())
    }

    fn take(&mut self, id: Option<ListenerId>) -> Option<Listener> {
        self.predecessor.as_mut()?.take_listener(&id?)
    }

    pub(super) fn of(&self, service: Service) -> Vec<Arc<Listener>> {
        self.open.iter().filter(|it| it.0 == service).map(|it| it.1.clone()).collect()
    }

    pub(super) fn log(&self) {
        for (service, address) in &self.open {
            info!(service = %service.name(), %address, "listening");
        }
    }

    pub(super) fn all(&self) -> Vec<Arc<Listener>> {
        self.open.iter().map(|it| it.1.clone()).collect()
    }

    pub(super) fn take_predecessor(&mut self) -> Option<Predecessor> {
        self.predecessor.take()
    }
}

/// A socket from systemd serves the service that it is named for, or whose `listen` has its port, or the only gateway.
fn assign(socket: Activated, services: &[(Service, Listen)]) -> Result<(Service, Arc<Listener>), String> {
    let named = [Service::Postgres, Service::Amqp, Service::Admin].into_iter().find(|it| it.name() == socket.name);
    let listener = socket.into_listener().map_err(|error| error.to_string())?;
    let only = |wanted: &dyn Fn(&(Service, Listen)) -> bool| {
        let mut found = services.iter().filter(|it| wanted(it));
        found.next().filter(|_| found.next().is_none()).map(|it| it.0)
    };
    let by_address = |address: SocketAddr| {
        only(&|it| it.1.tcp().any(|own| own == address))
            .or_else(|| only(&|it| it.1.tcp().any(|own| own.port() == address.port())))
            .or_else(|| only(&|it| it.0 != Service::Admin))
    };
    match named.or_else(|| listener.tcp_address().map_or(Some(Service::Postgres), by_address)) {
        None => {
            Err(format!("no `listen` has the port of {listener}; set FileDescriptorName= to postgres, amqp or admin"))
        }
        Some(service) if !services.iter().any(|it| it.0 == service) => {
            Err(format!("{listener} is for {0}, but the settings have no [{0}] section", service.name()))
        }
        Some(service) if service != Service::Postgres && listener.tcp_address().is_none() => {
            Err(format!("{listener} is for {}, but only Postgres has Unix sockets", service.name()))
        }
        Some(service) => Ok((service, listener.into())),
    }
}
