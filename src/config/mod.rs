//! Settings: their types and defaults, and how flags, the environment and a file become them.

mod admin;
mod advice;
mod amqp;
mod changes;
mod dependency;
mod forward;
mod postgres;
mod read;
mod recovery;
mod runtime;
mod settings;
#[cfg(test)]
mod tests;
pub mod text_file;
mod tls;
mod values;

pub use admin::Admin;
pub use advice::Deployment;
pub use amqp::{Amqp, AutomaticReplay, OnReject, QueueRule, Retries, Tier};
pub use dependency::Dependency;
pub use forward::Forward;
pub use postgres::{Auth, AuthMethod, Bound, HbaSource, MAX_NAME, Mode, Postgres, Route, RouteRule, Target};
pub use read::{Effective, Error, Flag, Inputs, Problem, Source, fingerprint};
pub use recovery::Recovery;
pub use runtime::{LogFormat, Runtime};
pub use settings::Settings;
pub use tls::{ChannelBinding, ClientCert, ClientCertificates, ListenerTls, ServerTls, TlsMode};
pub use values::{Address, ByteSize, FileMode, Glob, HttpUrl, Listen, Ranges, Secret, SocketPath, Timeout};
