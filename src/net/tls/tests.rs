//! Real handshakes in memory, with certificates made as the Postgres manual makes them.

use std::io;
use std::path::PathBuf;
use std::{fs, process::Command};

use rustls::{SupportedProtocolVersion, pki_types::ServerName, version};
use tempfile::TempDir;

use super::*;
use crate::config::TlsMode::*;

const ALPN: &[u8] = b"postgresql";
const HOST: &str = "db.example.com";
const NEW_KEY: &str = "-nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256";
const NAMED: &str = "subjectAltName=DNS:db.example.com";
const AUTHORITY: &str = "basicConstraints=CA:TRUE";

/// A folder of `NAME.crt` and `NAME.key` files.
struct Pki(TempDir);

impl Pki {
    fn new() -> Self {
        let pki = Self(TempDir::new().unwrap());
        pki.self_sign("root", "root");
        pki
    }

    fn path(&self, name: &str, extension: &str) -> PathBuf {
        self.0.path().join(name).with_extension(extension)
    }

    fn openssl(&self, arguments: &str) {
        let mut openssl = Command::new("openssl");
        let output = openssl.args(arguments.split_whitespace()).current_dir(&self.0).output();
        let output = output.expect("these tests need the openssl command");
        assert!(output.status.success(), "{output:?}");
    }

    fn self_sign(&self, name: &str, common: &str) {
        self.openssl(&format!("req -new -x509 -text {NEW_KEY} -subj /CN={common} -out {name}.crt -keyout {name}.key"));
    }

    /// Without extensions, OpenSSL before 3.2 makes a version 1 certificate.
    fn issue(&self, name: &str, common: &str, issuer: &str, extensions: &str) {
        fs::write(self.path("ext", ""), extensions).unwrap();
        let extensions = if extensions.is_empty() { "" } else { "-extfile ext" };
        self.openssl(&format!("req -new {NEW_KEY} -subj /CN={common} -out csr -keyout {name}.key"));
        self.openssl(&format!(
            "x509 -req -in csr -CA {issuer}.crt -CAkey {issuer}.key -CAcreateserial \
             {extensions} -out {name}.crt"
        ));
        let chain = [name, issuer].map(|name| fs::read(self.path(name, "crt")).unwrap());
        fs::write(self.path(name, "crt"), chain.concat()).unwrap();
    }

    fn listener(&self, cert: &str, key: &str) -> Result<TlsAcceptor, TlsError> {
        let (cert, key) = (Some(self.path(cert, "crt")), Some(self.path(key, "key")));
        acceptor(&ListenerTls { require: false, cert, key, ..ListenerTls::default() }, ALPN)
    }

    async fn connects(&self, server: &str, mode: TlsMode, ca: Option<&str>, host: &str) -> bool {
        let client = client(mode, ca.map(|ca| self.path(ca, "crt")), ALPN);
        handshake(self.listener(server, server).unwrap(), client, host).await.is_ok()
    }
}

fn client(mode: TlsMode, ca: Option<PathBuf>, alpn: &[u8]) -> TlsConnector {
    connector(&ServerTls::new(mode, ca), alpn).unwrap().unwrap()
}

/// Gives the protocol agreed on.
async fn handshake(server: TlsAcceptor, client: TlsConnector, host: &str) -> io::Result<Option<Vec<u8>>> {
    let (near, far) = tokio::io::duplex(1 << 16);
    let host = ServerName::try_from(host.to_owned()).unwrap();
    let (stream, _) = tokio::try_join!(client.connect(host, near), server.accept(far))?;
    Ok(stream.get_ref().1.alpn_protocol().map(Vec::from))
}

#[tokio::test]
async fn self_signed_listener_serves_clients_with_its_protocol_or_none() {
    let server =
        acceptor(&ListenerTls { require: false, cert: None, key: None, ..ListenerTls::default() }, ALPN).unwrap();
    let offer = |alpn| handshake(server.clone(), client(Require, None, alpn), HOST);
    assert_eq!(offer(ALPN).await.unwrap().unwrap(), ALPN);
    assert_eq!(offer(b"").await.unwrap(), None);
    assert!(offer(b"h2").await.is_err());
}

#[tokio::test]
async fn modes_check_what_libpq_checks() {
    assert!(connector(&ServerTls::new(Disable, None), ALPN).unwrap().is_none());
    let pki = Pki::new();
    pki.self_sign("namesake", "root");
    pki.self_sign("own", HOST);
    pki.issue("modern", "unused", "root", NAMED);
    pki.issue("old", HOST, "root", "");
    pki.issue("wildcard", "*.example.com", "root", "basicConstraints=CA:FALSE");
    pki.issue("middle", "middle", "root", AUTHORITY);
    pki.issue("chained", "unused", "middle", NAMED);

    for server in ["own", "modern", "old", "wildcard", "chained"] {
        let ca = Some(if server == "own" { "own" } else { "root" });
        let elsewhere = "a.db.example.com";
        let cases = [
            (Prefer, None, elsewhere, true),
            (Require, None, elsewhere, true),
            (Require, ca, elsewhere, true),
            (Require, Some("namesake"), HOST, false),
            (VerifyCa, ca, elsewhere, true),
            (VerifyCa, Some("namesake"), HOST, false),
            (VerifyFull, ca, HOST, true),
            (VerifyFull, ca, elsewhere, false),
            (VerifyFull, ca, "127.0.0.1", false),
            (VerifyFull, Some("namesake"), HOST, false),
            (VerifyFull, None, HOST, false),
        ];
        for (mode, ca, host, expected) in cases {
            let connected = pki.connects(server, mode, ca, host).await;
            assert_eq!(connected, expected, "{server} {mode:?} {ca:?} {host}");
        }
    }
}

#[tokio::test]
async fn common_name_never_overrides_alternative_names_or_constraints() {
    let pki = Pki::new();
    pki.issue("other", HOST, "root", "subjectAltName=DNS:other.example.com");
    let limited = format!("{AUTHORITY}\nnameConstraints=permitted;DNS:example.org");
    pki.issue("limited", "limited", "root", &limited);
    pki.issue("outside", HOST, "limited", "basicConstraints=CA:FALSE");
    for (server, ca) in [("other", "root"), ("outside", "root"), ("outside", "limited")] {
        assert!(!pki.connects(server, VerifyFull, Some(ca), HOST).await, "{server} {ca}");
    }
}

#[test]
fn listed_certificate_counts_only_between_its_dates() {
    use rustls::{client::danger::ServerCertVerifier, pki_types::UnixTime};
    let root = Pki::new();
    let root = root.path("root", "crt");
    let trust = Trust::Chain(Authorities::load(Some(&root)).unwrap());
    let (der, host) = (&pem::certificates(&root).unwrap()[0], HOST.try_into().unwrap());
    let valid_at = |seconds| {
        let time = UnixTime::since_unix_epoch(std::time::Duration::from_secs(seconds));
        trust.verify_server_cert(der, &[], &host, &[], time).is_ok()
    };
    assert_eq!([0, UnixTime::now().as_secs(), 1 << 40].map(valid_at), [false, true, false]);
}

#[tokio::test]
async fn server_must_hold_its_certificates_key() {
    let pki = Pki::new();
    pki.issue("old", HOST, "root", "");
    let connects = async |key, version: &'static SupportedProtocolVersion| {
        let chain = pem::certificates(&pki.path("old", "crt")).unwrap();
        let identity = CertifiedKey::new(chain, pem::signing_key(&pki.path(key, "key")).unwrap());
        let server = ServerConfig::builder_with_provider(provider().into())
            .with_protocol_versions(&[version])
            .unwrap()
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(SingleCertAndKey::from(identity)));
        let client = client(VerifyFull, Some(pki.path("root", "crt")), ALPN);
        handshake(Arc::new(server).into(), client, HOST).await.is_ok()
    };
    for version in [&version::TLS12, &version::TLS13] {
        assert!(connects("old", version).await);
        assert!(!connects("root", version).await);
    }
}

#[test]
fn a_clients_chain_counts_only_through_authorities() {
    use rustls::pki_types::UnixTime;
    let pki = Pki::new();
    pki.self_sign("namesake", "root");
    pki.issue("middle", "middle", "root", AUTHORITY);
    pki.issue("last", "last", "root", &format!("{AUTHORITY},pathlen:0"));
    pki.issue("beyond", "beyond", "last", AUTHORITY);
    pki.issue("old", "old", "root", "");
    pki.issue("modern", "modern", "root", NAMED);
    let authorities = Authorities::load(Some(&pki.path("root", "crt"))).unwrap();
    let issuers = [
        ("root", true),
        ("middle", true),
        ("last", true),
        ("beyond", false),
        ("old", false),
        ("modern", false),
        ("namesake", false),
    ];
    for (issuer, expected) in issuers {
        for extensions in ["", NAMED, AUTHORITY] {
            pki.issue("client", "app", issuer, extensions);
            let chain = pem::certificates(&pki.path("client", "crt")).unwrap();
            let is_valid_at = |time| authorities.check_client(&chain[0], &chain[1..], time).is_ok();
            assert_eq!(is_valid_at(UnixTime::now()), expected, "{issuer} {extensions}");
            assert!(!is_valid_at(UnixTime::since_unix_epoch(std::time::Duration::from_secs(1 << 36))));
        }
    }
}

#[tokio::test]
async fn files_saved_on_windows_work() {
    let pki = Pki::new();
    pki.issue("middle", "middle", "root", AUTHORITY);
    pki.issue("server", "unused", "middle", NAMED);
    for path in [pki.path("server", "crt"), pki.path("server", "key"), pki.path("root", "crt")] {
        let text = fs::read_to_string(&path).unwrap().replace('\n', "\r\n");
        fs::write(path, text.replace("-----BEGIN", "\u{feff}-----BEGIN")).unwrap();
    }
    assert!(pki.connects("server", VerifyFull, Some("root"), HOST).await);

    let (key, text) = (pki.path("server", "key"), fs::read_to_string(pki.path("server", "key")).unwrap());
    fs::write(key, Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes))).unwrap();
    assert!(pki.connects("server", VerifyFull, Some("root"), HOST).await);
}

#[test]
fn errors_name_the_file_and_the_fix() {
    let pki = Pki::new();
    pki.self_sign("other", "other");
    pki.openssl("pkey -in root.key -aes256 -passout pass:secret -out locked.key");
    fs::copy(pki.path("root", "key"), pki.path("swapped", "crt")).unwrap();
    let cases = [
        ("absent", "root", "absent.crt", "check the path"),
        ("swapped", "root", "swapped.crt", "BEGIN CERTIFICATE"),
        ("root", "locked", "locked.key", "no passphrase"),
        ("root", "other", "other.key", "matching pair"),
    ];
    for (cert, key, file, fix) in cases {
        let error = pki.listener(cert, key).err().unwrap().to_string();
        assert!(error.contains(file) && error.contains(fix), "{error}");
    }
}
