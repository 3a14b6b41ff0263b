//! The list of users and their secrets, in the format of PgBouncer's `auth_file`.
//!
//! A line is `"user" "secret"`, with `""` for a quote inside either and anything after them
//! ignored. A line that starts with `;` or `#` is a comment. A user's last line wins.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use zeroize::Zeroizing;

use super::scram::{Verifier, salt_for};
use super::{Credential, PasswordHash};
use crate::config::text_file;

/// It has no `Debug`, so that no password can be printed.
#[derive(Default)]
pub struct UsersFile {
    entries: HashMap<Vec<u8>, Entry>,
    warnings: Vec<String>,
}

struct Entry {
    line: usize,
    /// `None` for an empty password, which as in Postgres no password matches.
    hash: Option<PasswordHash>,
    /// A SCRAM verifier gives none.
    credential: Credential,
}

/// What is wrong with a line. None quotes it, since any part of a broken line may be a secret.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
enum Fault {
    #[error(r#"expected "user" "secret", both in straight double quotes, with "" for a quote"#)]
    Syntax,
    #[error("the line holds zero bytes, as UTF-16 does; save the file as UTF-8")]
    NotText,
    #[error("the SCRAM verifier is damaged; copy it again, whole, from pg_authid.rolpassword")]
    Verifier,
}

impl UsersFile {
    pub fn load(path: &Path) -> Result<Self, String> {
        let unreadable = |cause| format!("cannot read the users file {}: {cause}; check `users_file`", path.display());
        let (text, mut file) = (text_file::read(path).map_err(unreadable)?, Self::default());
        for (number, line) in text_file::lines(&text) {
            file.add(number, line.trim_ascii())
                .map_err(|fault| format!("{}, line {number}: {fault}", path.display()))?;
        }
        let md5 = file.entries.iter().filter(|(_, entry)| matches!(entry.hash, Some(PasswordHash::Md5(_))));
        let md5 = BTreeMap::from_iter(md5.map(|(user, entry)| (entry.line, String::from_utf8_lossy(user))));
        let warning = |(line, user)| {
            format!(
                "{}, line {line}: the user {user:?} has only an MD5 hash, which works only while the server has the same \
                 hash; set the password again with password_encryption = 'scram-sha-256', and copy it from pg_authid",
                path.display()
            )
        };
        file.warnings = md5.into_iter().map(warning).collect();
        Ok(file)
    }

    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Whether some user has a SCRAM verifier, with which riprap cannot log in by itself.
    pub fn has_verifiers(&self) -> bool {
        self.entries.values().any(|entry| entry.hash.is_some() && entry.credential == Credential::None)
    }

    /// `None` if the file lacks the user, and `Some(None)` if its password is empty.
    pub fn hash(&self, user: &[u8]) -> Option<Option<&PasswordHash>> {
        self.entries.get(user).map(|entry| entry.hash.as_ref())
    }

    /// What the file gives riprap to log in to a server with, as `user`.
    pub fn credential(&self, user: &[u8]) -> Credential {
        self.entries.get(user).map_or(Credential::None, |entry| entry.credential.clone())
    }

    fn add(&mut self, number: usize, mut line: &[u8]) -> Result<(), Fault> {
        if line.contains(&0) {
            return Err(Fault::NotText);
        }
        if matches!(line, [] | [b';' | b'#', ..]) {
            return Ok(());
        }
        let user = take_quoted(&mut line).ok_or(Fault::Syntax)?.to_vec();
        // PgBouncer skips whatever stands between the two.
        while let [b' ' | b'\t' | b',' | b':' | b'=', rest @ ..] = line {
            line = rest;
        }
        let secret = take_quoted(&mut line).ok_or(Fault::Syntax)?;
        // Otherwise `"pass"word"`, with its quote not doubled, would be read as `pass`.
        if line.first().is_some_and(|next| !b" \t,;#".contains(next)) {
            return Err(Fault::Syntax);
        }
        let (hash, credential) = match PasswordHash::parse(&secret) {
            Some(PasswordHash::Md5(hash)) => (Some(PasswordHash::Md5(hash.clone())), Credential::Md5(hash)),
            Some(verifier) => (Some(verifier), Credential::None),
            None if secret.is_empty() => (None, Credential::None),
            None if secret.starts_with(Verifier::PREFIX) => return Err(Fault::Verifier),
            None => {
                // Anyone can ask for the salt, so it must not depend on the password.
                let verifier = Verifier::from_password(&secret, &salt_for(&user, b""));
                (Some(PasswordHash::Scram(verifier)), Credential::Password(secret))
            }
        };
        self.entries.insert(user, Entry { line: number, hash, credential });
        Ok(())
    }
}

fn take_quoted(line: &mut &[u8]) -> Option<Zeroizing<Vec<u8>>> {
    let mut rest = line.trim_ascii_start().strip_prefix(b"\"")?;
    // Growing would leave copies behind that nothing wipes.
    let mut field = Zeroizing::new(Vec::with_capacity(rest.len()));
    loop {
        match rest {
            [b'"', byte @ b'"', tail @ ..] | [byte @ (..b'"' | b'#'..), tail @ ..] => {
                field.push(*byte);
                rest = tail;
            }
            [b'"', tail @ ..] => {
                *line = tail;
                return Some(field);
            }
            [] => return None,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    const VERIFIER: &str = "SCRAM-SHA-256$4096:W22ZaJ0SNY7soEsUEjb6gQ==$\
        WG5d8oPm3OtcPnkdi4Uo7BkeZkBFzpcXkuLmtbsT4qY=:wfPLwcE6nTWhTAmQ7tl2KeoiWGPlZqQxSrmfPwDl2dU=";

    fn parse(text: &str) -> UsersFile {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, text).unwrap();
        UsersFile::load(file.path()).unwrap()
    }

    fn password(file: &UsersFile, user: &str) -> Option<Vec<u8>> {
        let Credential::Password(password) = file.credential(user.as_bytes()) else { return None };
        Some(password.to_vec())
    }

    fn verifier(file: &UsersFile, user: &[u8]) -> Verifier {
        let Some(Some(PasswordHash::Scram(verifier))) = file.hash(user) else { panic!("no verifier") };
        verifier.clone()
    }

    #[test]
    fn reads_pgbouncers_format_however_it_was_saved() {
        let lines = [
            r#""app" "old""#,
            "",
            r#"; "gone" "x""#,
            r#"  "o""brien"	"a ""b"" ;c" "" and the rest"#,
            &format!(r#""hashed" "{VERIFIER}""#),
            r#""none" """#,
            r#""exported","pw","""#,
            r#""app" "md5 is only a prefix""#,
        ];
        for (mark, newline) in [("", "\n"), ("\u{feff}", "\r\n"), ("", "\r")] {
            let file = parse(&format!("{mark}{}", lines.join(newline)));
            assert_eq!(password(&file, "app").unwrap(), b"md5 is only a prefix");
            assert_eq!(password(&file, "o\"brien").unwrap(), br#"a "b" ;c"#);
            assert_eq!(password(&file, "hashed"), None);
            assert_eq!(password(&file, "exported").unwrap(), b"pw");
            assert_eq!(verifier(&file, b"hashed"), Verifier::parse(VERIFIER.as_bytes()).unwrap());
            assert!(matches!((file.hash(b"gone"), file.hash(b"none")), (None, Some(None))));
            assert!(file.warnings().is_empty());
        }
    }

    #[test]
    fn an_md5_line_gets_a_warning_without_its_hash() {
        let md5 = "md545f2603610af569b6155c45067268c6b";
        let file = parse(&format!("\"renewed\" \"{md5}\"\n\"admin\" \"{md5}\"\n\"renewed\" \"pw\""));
        let [warning] = file.warnings() else { panic!("{:?}", file.warnings()) };
        assert!(warning.contains(r#"line 2: the user "admin""#) && !warning.contains(md5), "{warning}");
        let Credential::Md5(hash) = file.credential(b"admin") else { panic!("no hash") };
        let answer = postgres_protocol::authentication::md5_hash(b"admin", b"1234", *b"salt") + "\0";
        assert!(hash.is_answered_by(b"salt", answer.as_bytes()) && !hash.is_answered_by(b"else", answer.as_bytes()));
    }

    #[test]
    fn replicas_agree_on_a_plain_passwords_verifier() {
        let (one, other) = (parse(r#""a" "pw""#), parse("\"b\" \"pw\"\n\"a\" \"pw\""));
        assert_eq!(verifier(&one, b"a"), verifier(&other, b"a"));
        assert_ne!(verifier(&one, b"a"), verifier(&other, b"b"));
    }

    #[test]
    fn bad_line_is_named_but_not_quoted() {
        let faults = [
            ("app hunter2", Fault::Syntax),
            (r#""hunter2""#, Fault::Syntax),
            (r#""app" "hunter2"#, Fault::Syntax),
            (r#""app" "hunter2"x""#, Fault::Syntax),
            ("\"\0a\0", Fault::NotText),
            (r#""app" "SCRAM-SHA-256$4096:hunter2""#, Fault::Verifier),
        ];
        let file = tempfile::NamedTempFile::new().unwrap();
        for (line, fault) in faults {
            fs::write(&file, format!("; users\r\n\r\n{line}\r\n")).unwrap();
            let error = UsersFile::load(file.path()).err().unwrap();
            assert_eq!(error, format!("{}, line 3: {fault}", file.path().display()));
        }
    }
}
