//! Whom a client's certificate names, spelled as Postgres compares it.

use std::fmt::Write;

use x509_parser::objects::{oid_registry, oid2abbrev};
use x509_parser::prelude::{AttributeTypeAndValue, FromDer, GeneralName, X509Certificate};

pub struct Subject {
    common_name: Option<String>,
    distinguished_name: Option<String>,
    dns_names: Vec<String>,
}

impl Subject {
    pub fn of(der: &[u8]) -> Option<Self> {
        let (_, certificate) = X509Certificate::from_der(der).ok()?;
        let subject = certificate.subject();
        let common_name = subject.iter_common_name().next().and_then(|name| name.as_str().ok()).map(String::from);
        let parts = subject.iter().map(|part| part.iter().map(attribute).collect::<Option<_>>().map(backward("+")));
        let alternatives = certificate.subject_alternative_name().ok().flatten();
        let dns_name =
            |name: &GeneralName<'_>| if let GeneralName::DNSName(name) = name { Some(name.to_string()) } else { None };
        let dns_names = alternatives.iter().flat_map(|it| &it.value.general_names).filter_map(dns_name).collect();
        Some(Self { common_name, dns_names, distinguished_name: parts.collect::<Option<_>>().map(backward(",")) })
    }

    pub fn common_name(&self) -> Option<&str> {
        self.common_name.as_deref()
    }

    pub fn dns_names(&self) -> &[String] {
        &self.dns_names
    }

    /// As `openssl x509 -subject -nameopt RFC2253` prints it.
    pub fn distinguished_name(&self) -> Option<&str> {
        self.distinguished_name.as_deref()
    }
}

fn backward(separator: &str) -> impl FnOnce(Vec<String>) -> String {
    move |mut parts| {
        parts.reverse();
        parts.join(separator)
    }
}

/// `None` if OpenSSL's spelling of it is not known.
fn attribute(attribute: &AttributeTypeAndValue<'_>) -> Option<String> {
    let name = match &*attribute.attr_type().to_id_string() {
        "1.2.840.113549.1.9.1" => "emailAddress",
        "0.9.2342.19200300.100.1.1" => "UID",
        "2.5.4.4" => "SN",
        "2.5.4.5" => "serialNumber",
        "2.5.4.9" => "street",
        "2.5.4.12" => "title",
        "2.5.4.17" => "postalCode",
        "2.5.4.42" => "GN",
        _ => oid2abbrev(attribute.attr_type(), oid_registry()).ok()?,
    };
    let (mut text, value) = (format!("{name}="), attribute.as_str().ok()?);
    for (index, byte) in value.bytes().enumerate() {
        let is_special = b",+\"\\<>;".contains(&byte)
            || (index == 0 && b" #".contains(&byte))
            || (index + 1 == value.len() && byte == b' ');
        match byte {
            _ if is_special => text.extend(['\\', byte.into()]),
            b' '..=b'~' => text.push(byte.into()),
            _ => write!(text, "\\{byte:02X}").ok()?,
        }
    }
    Some(text)
}
