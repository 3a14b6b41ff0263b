//! `[*.tls]` and `[*.server_tls]`: encryption toward clients and toward servers.

use std::path::PathBuf;

use super::read::{Section, choice};

#[derive(Clone, Debug, Default)]
pub struct ListenerTls {
    /// A client that asks for TLS is told that there is none.
    pub is_disabled: bool,
    pub require: bool,
    /// Set together with `key`, or not at all.
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
    pub clients: Option<ClientCertificates>,
}

#[derive(Clone, Debug)]
pub struct ClientCertificates {
    pub ca: PathBuf,
    pub mode: ClientCert,
    /// A DNS alternative name identifies a client as its common name does.
    pub has_dns_names: bool,
}

/// As `clientcert` in `pg_hba.conf`, for every client.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClientCert {
    Optional,
    VerifyCa,
    VerifyFull,
}

choice!(ClientCert { Optional = "optional", VerifyCa = "verify-ca", VerifyFull = "verify-full" });

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ServerTls {
    pub mode: TlsMode,
    pub ca: Option<PathBuf>,
    /// What riprap presents. Set together with `key`, or not at all.
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
    pub channel_binding: ChannelBinding,
}

/// As libpq's `channel_binding`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ChannelBinding {
    Disable,
    #[default]
    Prefer,
    Require,
}

choice!(ChannelBinding { Disable = "disable", Prefer = "prefer", Require = "require" });

/// As libpq's `sslmode`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum TlsMode {
    Disable,
    #[default]
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

choice!(TlsMode {
    Disable = "disable",
    Prefer = "prefer",
    Require = "require",
    VerifyCa = "verify-ca",
    VerifyFull = "verify-full",
});

impl ListenerTls {
    /// For Postgres, where each client asks for TLS or does not.
    pub(super) fn read_negotiated(section: &mut Section) -> Self {
        let (is_disabled, require) = (!section.or("enable", true), section.or("require", false));
        let clients = match section.optional("client_ca") {
            Some(ca) => Some(ClientCertificates {
                ca,
                mode: section.or("client_cert", ClientCert::VerifyCa),
                has_dns_names: section.or("client_dns_names", false),
            }),
            None => {
                let (mode, names) =
                    (section.optional::<ClientCert>("client_cert"), section.optional("client_dns_names"));
                let is_unchecked = (mode.is_some() || names == Some(true)) && !section.has("client_ca");
                section.ensure(!is_unchecked, "client_ca", "checking clients needs the authorities to trust; add them");
                None
            }
        };
        section.ensure(
            !(is_disabled && (require || clients.is_some())),
            "enable",
            "require and client_ca need TLS; remove them, or write true",
        );
        Self { is_disabled, require, clients, ..Self::read_implicit(section) }
    }

    /// For AMQP, where a port with a certificate speaks nothing but TLS.
    pub(super) fn read_implicit(section: &mut Section) -> Self {
        let (cert, key) = read_pair(section);
        Self { require: cert.is_some(), cert, key, ..Self::default() }
    }
}

impl ServerTls {
    /// Checks the server's certificate as `mode` says, and presents none.
    pub fn new(mode: TlsMode, ca: Option<PathBuf>) -> Self {
        Self { mode, ca, ..Self::default() }
    }

    pub(super) fn read_postgres(section: &mut Section) -> Self {
        let tls = Self::read(section, TlsMode::Prefer);
        let channel_binding = section.or("channel_binding", ChannelBinding::Prefer);
        section.ensure(
            channel_binding != ChannelBinding::Require || tls.mode != TlsMode::Disable,
            "channel_binding",
            r#"channel binding needs TLS; set mode to "require""#,
        );
        let (cert, key) = read_pair(section);
        Self { cert, key, channel_binding, ..tls }
    }

    pub(super) fn read(section: &mut Section, default: TlsMode) -> Self {
        let tls = Self::new(section.or("mode", default), section.optional("ca"));
        // Anyone can get a certificate from a public authority, so without the name it proves nothing.
        section.ensure(
            tls.mode != TlsMode::VerifyCa || section.has("ca"),
            "mode",
            r#"verify-ca needs ca; add it, or write "verify-full" to use the system's authorities"#,
        );
        tls
    }
}

fn read_pair(section: &mut Section) -> (Option<PathBuf>, Option<PathBuf>) {
    section.ensure(section.has("key") || !section.has("cert"), "key", "cert needs its private key; add it");
    section.ensure(section.has("cert") || !section.has("key"), "cert", "key needs its certificate; add it");
    (section.optional("cert"), section.optional("key"))
}
