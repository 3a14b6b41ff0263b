//! Rules either load or name the line at fault, and matching them asks for no fact twice.

use riprap::postgres::auth::hba::{Client, Facts, Hba, Roles};

/// The input is `pg_hba.conf`, an `&`, and `pg_ident.conf`.
pub fn check(input: &[u8]) {
    let mut files = input.splitn(2, |byte| *byte == b'&');
    let hba = match Hba::parse(files.next().unwrap_or_default(), files.next().unwrap_or_default()) {
        Ok(hba) => hba,
        Err(error) => {
            let error = error.to_string();
            return assert!(error.contains(".conf, line ") || error.contains("has no rules"), "{error}");
        }
    };
    for (address, database) in [("unix", None), ("10.0.0.1", Some(&b"app"[..])), ("::1", Some(b"\xff"))] {
        let facts = Facts {
            host_name: Some(Some("a.example".into())),
            interfaces: Some(Vec::new()),
            roles: Some(Roles::default()),
        };
        let client = Client { user: b"app", database, address: address.parse().ok(), is_tls: true, facts };
        assert!(hba.find(&client).is_ok());
        assert!(hba.rules().iter().all(|rule| hba.allows(rule, b"app@example", &client).is_ok()));
    }
}
