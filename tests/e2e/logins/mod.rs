//! Who may log in: HBA rules, certificates, channel binding and MD5 hashes.

mod binding;
mod certificates;
mod md5;
mod methods;
mod rules;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use crate::cli::finish;
use crate::harness::{Certificate, Database, Folder, Login, Postgres, pg_program, run};

const EC: &str = "ec -pkeyopt ec_paramgen_curve:P-256";

/// A folder of `NAME.crt` and `NAME.key` files, made as the Postgres manual makes them, with an authority `root`.
struct Pki(Folder);

impl Pki {
    async fn new() -> Self {
        let pki = Self(Folder::new());
        pki.self_sign("root", EC).await;
        pki
    }

    /// `how` is what follows `-newkey`.
    async fn self_sign(&self, name: &str, how: &str) {
        self.openssl(&format!("req -x509 -nodes -subj /CN={name} -out {name}.crt -keyout {name}.key -newkey {how}"))
            .await;
    }

    /// Without `extensions`, OpenSSL before 3.2 makes a version 1 certificate.
    async fn issue(&self, name: &str, subject: &str, extensions: &str) {
        let extensions = match extensions {
            "" => String::new(),
            _ => format!("-extfile {}", self.0.write("extensions", extensions).display()),
        };
        self.openssl(&format!("req -new -nodes -utf8 -subj {subject} -out csr -keyout {name}.key -newkey {EC}")).await;
        self.openssl(&format!(
            "x509 -req -in csr -CA root.crt -CAkey root.key -CAcreateserial {extensions} -out {name}.crt"
        ))
        .await;
    }

    async fn openssl(&self, arguments: &str) {
        run(Command::new("openssl").args(arguments.split_whitespace()).current_dir(self.0.path())).await;
    }

    fn path(&self, file: &str) -> String {
        self.0.path().join(file).display().to_string()
    }

    fn read(&self, file: &str) -> String {
        fs::read_to_string(self.path(file)).unwrap()
    }

    /// The `cert` and `key` of a section of riprap's settings.
    fn settings(&self, name: &str) -> String {
        format!("cert = '{0}.crt'\nkey = '{0}.key'\n", self.path(name))
    }

    /// The same, as options of a URL.
    fn options(&self, name: &str) -> String {
        fs::set_permissions(self.path(&format!("{name}.key")), Permissions::from_mode(0o600)).unwrap();
        format!("sslmode=require&sslcert={0}.crt&sslkey={0}.key", self.path(name))
    }

    /// A server that presents `root`, and trusts the client certificates that it has signed.
    async fn server(&self) -> Postgres {
        let (cert_pem, key_pem) = (self.read("root.crt"), self.read("root.key"));
        let server = Postgres::with_tls(&Certificate { ca_pem: cert_pem.clone(), cert_pem, key_pem }).await;
        server.configure("ssl_ca_file = 'server.crt'");
        server.reload().await;
        server
    }
}

/// Whether psql logs in and runs a query, or else what it says. An empty password is none.
async fn psql(login: &Login, options: &str) -> Result<(), String> {
    let mut psql = Command::new(pg_program("psql"));
    psql.env_clear().env("HOME", "/nonexistent").args(["-XAtwc", "SELECT user", &format!("{}?{options}", login.url())]);
    match finish(&mut psql).await {
        (0, output) if output.trim() == login.user => Ok(()),
        (_, output) => Err(output),
    }
}

#[track_caller]
fn assert_says(outcome: Result<(), String>, words: &str) {
    assert!(outcome.as_ref().is_err_and(|said| said.contains(words)), "expected {words:?}, got {outcome:?}");
}

/// What the server stores for the owner of `db`.
async fn stored_hash(db: &Database) -> String {
    db.admin().await.value(format!("SELECT passwd FROM pg_shadow WHERE usename = '{}'", db.user)).await
}

/// Settings for `method = "scram"`, with a users file that gives the owner of `db` this secret.
fn listing(db: &Database, secret: &str, folder: &Folder) -> String {
    let file = folder.write("users.txt", format!("\"{}\" \"{secret}\"\n", db.user));
    format!("auth.method = 'scram'\nauth.users_file = {file:?}\n")
}
