//! Encryption toward clients and toward servers.

use super::document::{Document, Table};
use super::entry::Error;
use super::machine::Paths;
use super::notes::Notes;
use super::parameters::Parameters;

const MODES: [&str; 6] = ["disable", "allow", "prefer", "require", "verify-ca", "verify-full"];

/// A file that the mode does not use is left among the `general` settings, and so is noted as dropped.
pub(super) fn translate(
    general: &mut Parameters,
    rules_check_certificates: bool,
    paths: &Paths<'_>,
    document: &mut Document,
    notes: &mut Notes,
) -> Result<(), Error> {
    let mut files = Files { general, paths, notes };
    files.toward_clients(rules_check_certificates, &mut document.tls)?;
    files.toward_servers(&mut document.server_tls)
}

struct Files<'a> {
    general: &'a mut Parameters,
    paths: &'a Paths<'a>,
    notes: &'a mut Notes,
}

impl Files<'_> {
    fn toward_clients(&mut self, rules_check_certificates: bool, tls: &mut Table) -> Result<(), Error> {
        let entry = self.general.take("client_tls_sslmode");
        let mode = entry.as_ref().map(|entry| entry.choice(&MODES)).transpose()?.unwrap_or("disable");
        let Some(entry) = entry.filter(|_| mode != "disable") else {
            tls.set("enable", false);
            return Ok(());
        };
        let verifies = mode.starts_with("verify");
        tls.set_some("require", (verifies || mode == "require").then_some(true));
        self.copy("client_tls_cert_file", "cert", tls)?;
        self.copy("client_tls_key_file", "key", tls)?;
        if verifies || rules_check_certificates {
            if !self.copy("client_tls_ca_file", "client_ca", tls)? {
                return Err(entry.error("checking clients' certificates needs client_tls_ca_file; add it"));
            }
            tls.set("client_cert", if verifies { "verify-ca" } else { "optional" });
            tls.set("client_dns_names", true);
        }
        Ok(())
    }

    fn toward_servers(&mut self, tls: &mut Table) -> Result<(), Error> {
        let entry = self.general.take("server_tls_sslmode");
        let written = entry.as_ref().map(|entry| entry.choice(&MODES)).transpose()?.unwrap_or("prefer");
        tls.set("mode", written);
        let has_ca = written.starts_with("verify") && self.copy("server_tls_ca_file", "ca", tls)?;
        let change = match written {
            "disable" => return Ok(()),
            "allow" => Some(("prefer", "which tries TLS first")),
            "verify-ca" if !has_ca => {
                Some(("verify-full", "since anyone can get a certificate from a public authority"))
            }
            _ => None,
        };
        if let Some(((mode, why), entry)) = change.zip(entry) {
            tls.set("mode", mode);
            self.notes.changed(&entry, format!(r#"it becomes "{mode}", {why}"#));
        }
        self.copy("server_tls_cert_file", "cert", tls)?;
        self.copy("server_tls_key_file", "key", tls).map(drop)
    }

    /// Says whether PgBouncer's `key` names a file.
    fn copy(&mut self, key: &str, to: &'static str, table: &mut Table) -> Result<bool, Error> {
        let Some(entry) = self.general.take_text(key) else { return Ok(false) };
        table.set(to, self.paths.find_file(&entry, self.notes)?);
        Ok(true)
    }
}
