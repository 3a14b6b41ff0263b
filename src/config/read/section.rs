//! Reads one section key by key. The keys asked for are the schema: any other is reported.
//!
//! A bad value is noted and its default stands in, so one pass finds every problem.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use super::tree::Table;
use super::{Error, Node, Problem, Setting, Source, Value};
use crate::config::Secret;

/// A setting in force, as `riprap check` prints it. A secret's value is hidden.
#[derive(Clone, Debug)]
pub struct Effective {
    pub key: String,
    pub value: String,
    pub default: Option<String>,
    pub source: Source,
    /// Changes with the value, a hidden one too, and with the contents of a file that it names.
    pub fingerprint: u64,
}

#[derive(Default)]
struct Findings {
    effective: Vec<Effective>,
    problems: Vec<Problem>,
}

pub struct Section<'a> {
    path: String,
    entries: &'a Table,
    source: &'a Source,
    known: Vec<String>,
    findings: &'a mut Findings,
}

static EMPTY: Table = Table::new();

impl<'a> Section<'a> {
    pub fn read_root<T>(root: &Table, read: impl FnOnce(&mut Section) -> T) -> Result<(T, Vec<Effective>), Error> {
        let mut findings = Findings::default();
        let value = Section::new(String::new(), root, &Source::Default, &mut findings).read(read);
        let Findings { effective, problems } = findings;
        if problems.is_empty() { Ok((value, effective)) } else { Err(Error::Invalid(problems)) }
    }

    /// What `read` makes of an empty section, so that each default is written once.
    pub fn defaults<T>(read: impl FnOnce(&mut Section) -> T) -> T {
        Section::new(String::new(), &EMPTY, &Source::Default, &mut Findings::default()).read(read)
    }

    fn new(path: String, entries: &'a Table, source: &'a Source, findings: &'a mut Findings) -> Self {
        Self { path, entries, source, known: Vec::new(), findings }
    }

    fn read<T>(mut self, read: impl FnOnce(&mut Section) -> T) -> T {
        let value = read(&mut self);
        for key in self.entries.keys() {
            if !self.known.contains(key) {
                self.reject(key, unknown_key(key, &self.known));
            }
        }
        value
    }

    pub fn optional<T: Setting>(&mut self, key: &str) -> Option<T> {
        let node = self.take(key)?;
        let parsed = match node.value {
            Value::NotUtf8 => Err("write it in UTF-8".into()),
            _ => T::parse(node),
        };
        let value = parsed.map_err(|fix| self.reject(key, fix)).ok()?;
        self.record(key, &value, &node.source);
        Some(value)
    }

    pub fn or<T: Setting>(&mut self, key: &str, default: T) -> T {
        let shown = default.show();
        let value = self.optional(key).unwrap_or_else(|| {
            self.record(key, &default, &Source::Default);
            default
        });
        if let Some(recorded) = self.findings.effective.last_mut() {
            recorded.default = Some(shown);
        }
        value
    }

    pub fn within<T: Setting + PartialOrd>(&mut self, key: &str, default: T, range: RangeInclusive<T>) -> T {
        let value = self.or(key, default);
        let fix = format!("write a value from {} to {}", range.start().show(), range.end().show());
        self.ensure(range.contains(&value), key, fix);
        value
    }

    pub fn positive(&mut self, key: &str, default: usize) -> usize {
        let value = self.or(key, default);
        self.ensure(value > 0, key, "write 1 or more");
        value
    }

    pub fn required<T: Setting + Default>(&mut self, key: &str) -> T {
        let value = self.optional(key);
        self.ensure(value.is_some(), key, "it is missing and has no default; add it");
        value.unwrap_or_default()
    }

    /// Reads `key`, or the file that `key_file` names: whichever has the stronger source.
    pub fn secret(&mut self, key: &str) -> Option<Secret> {
        let file_key = format!("{key}_file");
        let [inline, in_file] = [key, &file_key].map(|key| self.take(key).map(|node| node.source.precedence()));
        if inline >= in_file {
            self.ensure(in_file.is_none() || inline > in_file, key, format!("{file_key} is set too; keep only one"));
            return self.optional(key);
        }
        let path: PathBuf = self.optional(&file_key)?;
        Secret::from_file(&path).map_err(|fix| self.reject(&file_key, fix)).ok()
    }

    /// Whether anyone wrote `key`, even wrongly.
    pub fn has(&self, key: &str) -> bool {
        self.entries.contains_key(key)
    }

    /// A section that is on even when absent.
    pub fn section<T>(&mut self, key: &str, read: impl FnOnce(&mut Section) -> T) -> T {
        let node = self.take(key);
        self.child(self.name(key), node, read)
    }

    /// A section that is off when absent.
    pub fn optional_section<T>(&mut self, key: &str, read: impl FnOnce(&mut Section) -> T) -> Option<T> {
        let node = self.take(key)?;
        Some(self.child(self.name(key), Some(node), read))
    }

    /// The sections written `[[key]]`, in order.
    pub fn repeated<T>(&mut self, key: &str, mut read: impl FnMut(&mut Section) -> T) -> Vec<T> {
        let name = self.name(key);
        match self.take(key).map(|node| &node.value) {
            None => Vec::new(),
            Some(Value::List(items)) => (items.iter().enumerate())
                .map(|(index, item)| self.child(format!("{name}[{index}]"), Some(item), &mut read))
                .collect(),
            Some(_) => {
                self.reject(key, format!("write each one in the file, under [[{name}]] with double brackets"));
                Vec::new()
            }
        }
    }

    /// Reads keys whose defaults are inherited, and so already listed as effective.
    pub fn overrides<T>(&mut self, read: impl FnOnce(&mut Self) -> T) -> T {
        let start = self.findings.effective.len();
        let value = read(self);
        self.findings.effective.extract_if(start.., |setting| setting.source == Source::Default).for_each(drop);
        value
    }

    /// The keys present, for a section whose keys are names that the user chose.
    pub fn names(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        self.entries.keys().map(String::as_str)
    }

    pub fn ensure(&mut self, holds: bool, key: &str, fix: impl Display) {
        if !holds {
            self.reject(key, fix);
        }
    }

    /// Keeps only a key's first problem: the rest follow from it.
    pub fn reject(&mut self, key: &str, fix: impl Display) {
        let place = self.entries.get(key).map_or(self.source, |node| &node.source).clone();
        let key = self.name(key);
        if !self.findings.problems.iter().any(|problem| problem.key == key) {
            self.findings.problems.push(Problem { key, place, fix: fix.to_string() });
        }
    }

    fn child<T>(&mut self, path: String, node: Option<&Node>, read: impl FnOnce(&mut Section) -> T) -> T {
        match node {
            None => Section::new(path, &EMPTY, self.source, self.findings).read(read),
            Some(Node { value: Value::Table(entries), source }) => {
                Section::new(path, entries, source, self.findings).read(read)
            }
            Some(Node { source, .. }) => {
                let fix = format!("it is a section, not a value; write its keys under [{path}]");
                self.findings.problems.push(Problem { key: path, place: source.clone(), fix });
                Self::defaults(read)
            }
        }
    }

    fn take(&mut self, key: &str) -> Option<&'a Node> {
        if !self.known.iter().any(|known| known == key) {
            self.known.push(key.to_owned());
        }
        self.entries.get(key)
    }

    fn record(&mut self, key: &str, value: &impl Setting, source: &Source) {
        let (key, fingerprint) = (self.name(key), value.fingerprint());
        self.findings.effective.push(Effective {
            key,
            value: value.show(),
            default: None,
            source: source.clone(),
            fingerprint,
        });
    }

    fn name(&self, key: &str) -> String {
        match self.path.as_str() {
            "" => key.escape_debug().to_string(),
            path => format!("{path}.{}", key.escape_debug()),
        }
    }
}

fn unknown_key(key: &str, known: &[String]) -> String {
    let key = key.to_ascii_lowercase();
    let nearest = (known.iter())
        .map(|candidate| (strsim::normalized_damerau_levenshtein(&key, candidate), candidate))
        .max_by(|a, b| a.0.total_cmp(&b.0));
    match nearest {
        Some((likeness, candidate)) if likeness >= 0.65 => format!("unknown key; did you mean {candidate}?"),
        _ => format!("unknown key; the keys here are {}", known.join(", ")),
    }
}
