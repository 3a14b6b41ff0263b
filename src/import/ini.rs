//! Reads `pgbouncer.ini` and what it includes into sections.
//!
//! The ini parser gets one line at a time, since it knows neither `%include` nor the line of an entry.

use std::path::{Path, PathBuf};
use std::rc::Rc;

use hashlink::LinkedHashMap;
use ini::{Ini, ParseOption};

use super::connection_string::unquote;
use super::entry::{Entry, Error, Place};
use super::machine::Paths;
use super::notes::Notes;
use super::parameters::Parameters;
use crate::config::text_file;

/// PgBouncer's own limit.
const MAX_DEPTH: usize = 10;
const MAX_FILES: usize = 1000;
const MAX_ENTRIES: usize = 10_000;
/// Their values are SQL or free text, in which quotes and comment signs mean something.
const VERBATIM: [&str; 5] =
    ["auth_query", "server_reset_query", "server_check_query", "auth_ldap_options", "login_notify_message"];
/// They have no default, so a second `[pgbouncer]` leaves them as they are.
const NEVER_RESET: [&str; 9] = [
    "auth_dbname",
    "auth_file",
    "auth_ident_file",
    "auth_ldap_options",
    "auth_user",
    "client_tls13_ciphers",
    "server_tls13_ciphers",
    "user",
    "verbose",
];
const SHAPE: &str = "expected [section], name = value, %include FILE or a comment";

#[derive(Default)]
pub(super) struct Sections {
    pub general: Parameters,
    /// By name. Each entry's value is a connection string.
    pub databases: LinkedHashMap<String, Entry>,
    pub users: LinkedHashMap<String, Entry>,
}

#[derive(Clone, Copy, PartialEq)]
enum Section {
    General,
    Databases,
    Users,
    Peers,
}

struct Reader<'a> {
    paths: &'a Paths<'a>,
    notes: &'a mut Notes,
    sections: Sections,
    /// An included file goes on in the section that includes it, and leaves its own last section open.
    section: Option<Section>,
    /// The files that are being read, outermost first.
    open: Vec<PathBuf>,
    files: usize,
    entries: usize,
    /// The entries that came before the latest `[pgbouncer]`.
    before_header: Vec<Place>,
}

impl Sections {
    pub fn read(path: &Path, paths: &Paths<'_>, notes: &mut Notes) -> Result<Self, Error> {
        let (sections, section, open, files, entries, before_header) = Default::default();
        let mut reader = Reader { paths, notes, sections, section, open, files, entries, before_header };
        reader.file(path, None)?;
        if reader.section.is_none() {
            return Err(Error::new(format!("{} has no [pgbouncer] or [databases] section", path.display())));
        }
        reader.note_resets();
        Ok(reader.sections)
    }
}

impl Reader<'_> {
    fn file(&mut self, path: &Path, included_at: Option<&Place>) -> Result<(), Error> {
        let error = |cause: String| included_at.map_or(Error::new(&cause), |place| place.error(&cause));
        let identity = self.paths.machine().identify(path).unwrap_or_else(|| path.into());
        self.files += 1;
        if self.open.contains(&identity) {
            return Err(error(format!("{} includes itself, so the includes form a cycle", path.display())));
        } else if self.open.len() > MAX_DEPTH {
            return Err(error(format!("includes are nested more than {MAX_DEPTH} deep")));
        } else if self.files > MAX_FILES {
            return Err(error(format!("more than {MAX_FILES} files are included")));
        }
        let text = self.paths.machine().read(path);
        let text = text.map_err(|cause| error(format!("cannot read {}: {cause}", path.display())))?;
        self.open.push(identity);
        let file: Rc<Path> = path.into();
        for (number, line) in text_file::lines(&text) {
            self.line(line, Place::new(file.clone(), number))?;
        }
        self.open.pop();
        Ok(())
    }

    fn line(&mut self, line: &[u8], place: Place) -> Result<(), Error> {
        if matches!(line.trim_ascii_start(), [b';' | b'#', ..]) {
            return Ok(());
        }
        let text = str::from_utf8(line).ok().filter(|text| !text.contains('\0'));
        let mut line = text.ok_or_else(|| place.error("the line is not text in UTF-8; save the file as UTF-8"))?.trim();
        if let Some(end) = line.find(']').filter(|_| line.starts_with('[')) {
            let (header, rest) = line.split_at(end + 1);
            self.header(header, &place)?;
            line = rest.trim_start();
        }
        if line.is_empty() || line.starts_with([';', '#']) {
            return Ok(());
        }
        match line.split_once(char::is_whitespace) {
            Some((word, path)) if word.eq_ignore_ascii_case("%include") => {
                let entry = Entry::new(place.clone(), "%include", plain(path));
                let path = self.paths.find(&entry, self.notes)?;
                self.file(path.as_ref(), Some(&place))
            }
            _ => self.entry(line, place),
        }
    }

    fn header(&mut self, header: &str, place: &Place) -> Result<(), Error> {
        let name = parse(header).and_then(|ini| ini.sections().flatten().next().map(str::to_ascii_lowercase));
        self.section = Some(match name.as_deref() {
            Some("pgbouncer") => Section::General,
            Some("databases") => Section::Databases,
            Some("users") => Section::Users,
            Some("peers") => Section::Peers,
            _ => {
                return Err(place.error("unknown section; PgBouncer has [pgbouncer], [databases], [users] and [peers]"));
            }
        });
        if self.section == Some(Section::General) {
            self.before_header = self.sections.general.iter().map(|entry| entry.place().clone()).collect();
        }
        Ok(())
    }

    fn entry(&mut self, line: &str, place: Place) -> Result<(), Error> {
        let (key, value) = split(line).map_err(|cause| place.error(cause))?;
        self.entries += 1;
        if self.entries > MAX_ENTRIES {
            return Err(place.error(format!("there are more than {MAX_ENTRIES} entries")));
        }
        let named = match self.section.ok_or_else(|| place.error("this entry comes before any [section]"))? {
            Section::General => {
                let key = key.to_ascii_lowercase();
                let value = if VERBATIM.contains(&&*key) { &value } else { plain(&value) };
                if !is_setting(&key, value) {
                    return Err(place.error(SHAPE));
                }
                self.sections.general.set(Entry::new(place, key, value));
                return Ok(());
            }
            Section::Peers => {
                self.notes.dropped_at(&place, "[peers]: list the other replicas in peers, under [admin]");
                return Ok(());
            }
            Section::Databases => &mut self.sections.databases,
            Section::Users => &mut self.sections.users,
        };
        if let Some(earlier) = named.replace(key.clone(), Entry::new(place, key, value)) {
            self.notes.dropped_at(earlier.place(), "a later line has the same name, and replaces this one");
        }
        Ok(())
    }

    /// Each `[pgbouncer]` puts PgBouncer's defaults back, which whoever wrote the earlier values cannot have meant.
    fn note_resets(&mut self) {
        let is_reset = |it: &&Entry| self.before_header.contains(it.place()) && !NEVER_RESET.contains(&it.key());
        let cause = "PgBouncer ignored it, since a later [pgbouncer] header puts the default back";
        for entry in self.sections.general.iter().filter(is_reset).cloned().collect::<Vec<_>>() {
            if entry.key() == "auth_type" && entry.choice(&["trust", "any"]).is_ok() {
                self.sections.general.take(entry.key());
                self.notes.dropped(&entry, cause);
            } else {
                self.notes.changed(&entry, format!("{cause}; the import keeps it"));
            }
        }
    }
}

fn parse(line: &str) -> Option<Ini> {
    let options = ParseOption { enabled_quote: false, enabled_escape: false, ..ParseOption::default() };
    Ini::load_from_str_opt(line, options).ok()
}

/// A name in quotes may hold anything, so the ini parser gets a stand-in for it. PgBouncer takes single quotes, and its
/// manual asks for double ones.
fn split(line: &str) -> Result<(String, String), &'static str> {
    let is_plain = |c: char| c.is_alphanumeric() || "_.-*".contains(c);
    let (name, rest) = match line.chars().next() {
        Some(quote @ ('\'' | '"')) => unquote(line, quote).ok_or("the name's quote is not closed")?,
        _ => {
            let (name, rest) = line.split_at(line.find(|c| !is_plain(c)).unwrap_or(line.len()));
            (name.to_owned(), rest)
        }
    };
    if name.is_empty() || !rest.trim_start().starts_with('=') {
        return Err(SHAPE);
    }
    let ini = parse(&format!("name{rest}")).ok_or(SHAPE)?;
    Ok((name, ini.general_section().get("name").ok_or(SHAPE)?.into()))
}

/// Without a comment behind it or quotes around it, which PgBouncer would take for part of the value.
fn plain(value: &str) -> &str {
    let is_comment = |(at, _): &(usize, &str)| *at == 0 || value[..*at].ends_with(char::is_whitespace);
    let value = value.match_indices([';', '#']).find(is_comment).map_or(value, |(at, _)| &value[..at]).trim();
    let unquoted = |quote: char| value.strip_prefix(quote)?.strip_suffix(quote).filter(|it| !it.contains(quote));
    unquoted('\'').or_else(|| unquoted('"')).unwrap_or(value)
}

/// An unknown key is named in a note, so a stray line of a password must not pass for one.
fn is_setting(key: &str, value: &str) -> bool {
    let is_word =
        |word: &str| word.trim_end_matches(|c: char| c.is_ascii_digit()).bytes().all(|it| it.is_ascii_lowercase());
    key.split('_').all(is_word)
        && !value.starts_with('=')
        && (key.contains('_') || !value.is_empty() || super::dropped::is_known(key))
}
