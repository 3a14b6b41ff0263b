//! What a rule asks of the clients that it matches: its method and options.

use super::tokens::Token;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Method {
    Reject,
    Trust,
    /// `md5` or `password`: any proof of the password.
    Password,
    /// `scram-sha-256`, which an MD5 hash does not satisfy.
    Scram,
    Peer,
    Cert,
}

impl Method {
    pub fn waives_password(self) -> bool {
        matches!(self, Self::Trust | Self::Peer | Self::Cert)
    }
}

/// In order of strictness.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum CertificateCheck {
    None,
    VerifyCa,
    VerifyFull,
}

#[derive(Clone, Debug)]
pub struct Requirement {
    pub method: Method,
    pub certificate: CertificateCheck,
    /// `clientname=DN`: a certificate is known by its whole subject, and not by its common name.
    pub uses_subject: bool,
    /// The name of a map in the ident file.
    pub map: Option<Vec<u8>>,
}

impl Requirement {
    pub(super) fn parse(method: &Token, is_local: bool, options: impl Iterator<Item = Token>) -> Result<Self, String> {
        let method = match &*method.text() {
            "reject" => Method::Reject,
            "trust" => Method::Trust,
            "md5" | "password" => Method::Password,
            "scram-sha-256" => Method::Scram,
            "peer" | "ident" if is_local => Method::Peer,
            "peer" => return Err("peer authentication is only supported on local sockets".into()),
            "cert" => Method::Cert,
            name @ ("ident" | "gss" | "sspi" | "pam" | "bsd" | "ldap" | "radius" | "oauth") => {
                let fix = match name {
                    "pam" | "bsd" | "ldap" | "radius" => {
                        "write password, and with auth.method = \"passthrough\" the server checks it its own way"
                    }
                    _ => "write scram-sha-256, cert or reject",
                };
                return Err(format!("riprap cannot enforce the method {name}; {fix}"));
            }
            name => {
                let known = "trust, reject, scram-sha-256, md5, password, peer or cert";
                return Err(format!("invalid authentication method {name:?}; write {known}, in lower case"));
            }
        };
        let mut requirement = Self { method, certificate: CertificateCheck::None, uses_subject: false, map: None };
        for option in options {
            requirement.set(&option)?;
        }
        if method == Method::Cert {
            requirement.certificate = CertificateCheck::VerifyFull;
        }
        Ok(requirement)
    }

    pub(super) fn has_certificate_option(&self) -> bool {
        self.uses_subject || (self.certificate != CertificateCheck::None && self.method != Method::Cert)
    }

    /// No error quotes a value, since those of other methods' options may be secret.
    fn set(&mut self, option: &Token) -> Result<(), String> {
        let text = option.text();
        let (name, value) =
            text.split_once('=').ok_or("an option is not written name=value; start a comment with #")?;
        match (name, value) {
            // Postgres 13 has these spellings.
            ("clientcert", "0" | "no-verify") => self.certificate = CertificateCheck::None,
            ("clientcert", "1" | "verify-ca") => self.certificate = CertificateCheck::VerifyCa,
            ("clientcert", "verify-full") => self.certificate = CertificateCheck::VerifyFull,
            ("clientcert", _) => return Err("invalid value for clientcert; write verify-ca or verify-full".into()),
            ("clientname", "CN" | "DN") => self.uses_subject = value == "DN",
            ("clientname", _) => return Err("invalid value for clientname; write CN or DN".into()),
            ("map", _) if matches!(self.method, Method::Peer | Method::Cert) => {
                self.map = option.bytes().strip_prefix(b"map=").map(Vec::from);
            }
            ("map", _) => return Err("the option map is only valid for the methods peer and cert".into()),
            _ => {
                return Err(format!(
                    "riprap cannot enforce the option {name:?}; it has clientcert, clientname and map"
                ));
            }
        }
        Ok(())
    }
}
