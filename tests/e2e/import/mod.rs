//! `riprap import`.

mod bad_input;
mod same_clients;
mod shapes;

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use riprap::config::{Inputs, Settings};

use crate::cli::riprap;
use crate::harness::Folder;

/// Every password in these tests holds this.
const SECRET: &str = "hunter2";

/// A folder with `pgbouncer.ini`, from which riprap is not run.
struct Setup(Folder);

struct Imported {
    toml: String,
    notes: String,
    /// What `riprap check` would show.
    values: BTreeMap<String, String>,
}

impl Setup {
    fn new(ini: impl AsRef<[u8]>) -> Self {
        Self(Folder::new()).with("pgbouncer.ini", ini)
    }

    fn with(self, name: &str, contents: impl AsRef<[u8]>) -> Self {
        fs::create_dir_all(self.0.path().join(name).with_file_name("")).unwrap();
        self.0.write(name, contents);
        self
    }

    fn with_users(self) -> Self {
        self.with("userlist.txt", format!("\"app\" \"{SECRET}\"\n"))
    }

    fn path(&self, name: &str) -> String {
        self.0.path().join(name).to_str().unwrap().into()
    }

    fn run(&self, from: &Path, flags: &[&str]) -> (i32, String, String) {
        let output = riprap(&["import", &self.path("pgbouncer.ini")]).args(flags).current_dir(from).output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(!stdout.contains(SECRET) && !stderr.contains(SECRET), "{stdout}{stderr}");
        (output.status.code().unwrap(), stdout, stderr)
    }

    fn import(&self) -> Imported {
        self.import_from("/".as_ref(), &[])
    }

    fn import_from(&self, from: &Path, flags: &[&str]) -> Imported {
        let (code, toml, notes) = self.run(from, flags);
        assert_eq!(code, 0, "{notes}");
        let elsewhere = Folder::new();
        let settings =
            Settings::load(&Inputs { file: Some(elsewhere.write("proxy.toml", &toml)), ..Inputs::default() });
        let effective = settings.unwrap_or_else(|error| panic!("{error}\n{toml}")).effective;
        Imported { toml, notes, values: effective.into_iter().map(|it| (it.key, it.value)).collect() }
    }

    fn error(&self) -> String {
        let (code, stdout, stderr) = self.run("/".as_ref(), &[]);
        assert_eq!((code, &*stdout), (2, ""), "{stderr}");
        stderr
    }
}

impl Imported {
    /// Each line is `key = value`, where the key is under `postgres`, and `-` is no value.
    #[track_caller]
    fn assert_values(&self, lines: &str) -> &Self {
        for (key, value) in lines.lines().filter_map(|line| line.trim().split_once(" = ")) {
            let found = self.values.get(&format!("postgres.{key}")).map_or("-", String::as_str);
            assert_eq!(found, value, "{key} in\n{}", self.toml);
        }
        self
    }

    /// The notes of this `kind` begin with these keys, and no others.
    #[track_caller]
    fn assert_notes(&self, kind: &str, keys: &str) -> &Self {
        let notes = self.notes.lines().filter_map(|line| line.strip_prefix(kind)?.strip_prefix(": "));
        let mut found: Vec<_> = notes.filter_map(|note| note.split([':', ' ']).next()).collect();
        found.sort_unstable();
        found.dedup();
        assert_eq!(found.join(" "), keys.split_whitespace().collect::<Vec<_>>().join(" "), "{}", self.notes);
        self
    }
}
