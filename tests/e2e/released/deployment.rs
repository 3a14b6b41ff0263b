//! Two replicas, one of which uses every part that the release had.

use std::path::PathBuf;
use std::process::Command;

use crate::cli::riprap;
use crate::harness::amqp::{self, Kind, Queue};
use crate::harness::{Database, Folder, Login, Port, Relay, Riprap, Service};

pub struct Deployment {
    pub riprap: Riprap,
    pub db: Database,
    pub queue: Queue,
    /// The queue whose messages are posted to `service`.
    pub forwarded: Queue,
    pub service: Service,
    pub to_broker: Relay,
    /// What the commands need of the settings.
    pub config: PathBuf,
    pub folder: Folder,
    _peer: Riprap,
    ports: [Port; 3],
}

impl Deployment {
    pub async fn new() -> Self {
        let (db, service, folder) = (Database::shared().await, Service::new().await, Folder::new());
        let (queue, forwarded) = (Queue::new(Kind::Classic).await, Queue::new(Kind::Classic).await);
        db.run("CREATE TABLE jobs AS SELECT 17 AS id, true AS stuck").await;
        let to_broker = Relay::to(queue.broker()).await;
        let ports = [(); 3].map(|()| Port::reserve());
        let [admin, peer_admin] = [0, 1].map(|own| Riprap::among(&ports[own], &ports[..2]));
        let for_commands = format!(
            "{admin}
             [[recovery]]
             name = 'jobs'
             url = '{}'
             every = '1h'
             find = 'SELECT id FROM jobs WHERE stuck'
             claim = 'SELECT FROM jobs WHERE id = $1 AND stuck FOR UPDATE'
             fix = 'UPDATE jobs SET stuck = false WHERE id = $1'",
            db.direct().url()
        );
        let settings = format!(
            "[amqp]
             listen = '{}'
             servers = ['{}']
             quick = {{ retries = 1, first_pause = '1ms' }}
             [dependencies.billing]
             probe = '{}'
             [[forward]]
             url = '{}'
             queue = '{}'
             to = '{}'
             dependency = 'billing'
             {for_commands}",
            ports[2].address(),
            to_broker.address,
            service.url("/health"),
            forwarded.login.url(),
            forwarded.name,
            service.url("/work"),
        );
        let _peer = Riprap::start(&db, &peer_admin).await;
        let riprap = Riprap::start(&db, &settings).await;
        riprap.wait_for_event("job_recovered").await;
        let config = folder.write("proxy.toml", for_commands);
        Self { riprap, db, queue, forwarded, service, to_broker, config, folder, _peer, ports }
    }

    pub fn sql(&self) -> Login {
        self.db.via(&self.riprap)
    }

    pub fn amqp(&self) -> amqp::Login {
        self.queue.login.at(self.ports[2].address())
    }

    /// `riprap LINE`, with this deployment's values for the words in capitals.
    pub fn command(&self, line: &str) -> Command {
        let mut command = riprap(&[]);
        command.args(line.split(' ').map(|word| match word {
            "ADMIN" => format!("http://{}", self.riprap.admin),
            "CONFIG" => self.config.display().to_string(),
            "DATABASE" => self.db.direct().url(),
            "BROKER" => self.queue.login.url(),
            "QUEUE" => self.queue.name.clone(),
            "DLQ" => self.queue.parked().name,
            word => word.into(),
        }));
        command.current_dir(self.folder.path());
        command
    }
}
