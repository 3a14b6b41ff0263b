//! What is shipped beside the code must agree with it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;
use std::process::Command;

use riprap::config::{Inputs, Settings, Source};

use crate::harness::{Folder, run};

type Values = BTreeMap<String, String>;

/// The keys that a section cannot do without.
const OPTIONAL_SECTIONS: &str = "
    [dependencies.NAME]\nprobe = 'http://127.0.0.1/'
    [[forward]]\nurl = 'amqp://127.0.0.1/'\nqueue = 'q'\nto = 'http://127.0.0.1/'
    [[recovery]]\nname = 'r'\nurl = 'postgres://app@127.0.0.1/app'
    find = 'SELECT 1'\nclaim = 'SELECT $1 FOR UPDATE'\nfix = 'SELECT $1'";
const GATEWAYS: &str = "[postgres]\n[amqp]\n[admin]\n";

fn read(path: &str) -> String {
    fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(path)).unwrap()
}

fn load(file: &str, environment: &[(&str, &str)]) -> Settings {
    let folder = Folder::new();
    let environment = environment.iter().map(|(name, value)| (name.into(), value.into())).collect();
    let inputs = Inputs { file: Some(folder.write("proxy.toml", file)), environment, flags: Vec::new() };
    Settings::load(&inputs).unwrap_or_else(|error| panic!("{error}"))
}

fn values(settings: Settings) -> Values {
    settings.effective.into_iter().map(|setting| (setting.key, setting.value)).collect()
}

fn unset(settings: &Settings) -> Vec<&str> {
    let unset = settings.effective.iter().filter(|setting| setting.source == Source::Default);
    unset.map(|setting| &*setting.key).collect()
}

/// The keys that are not at their defaults.
fn changed_keys(settings: Settings) -> Vec<String> {
    let defaults = values(load(GATEWAYS, &[]));
    values(settings).into_iter().filter(|(key, value)| defaults.get(key) != Some(value)).map(|(key, _)| key).collect()
}

#[test]
fn proxy_toml_lists_every_default() {
    let shipped = load(&read("proxy.toml"), &[]);
    assert_eq!(unset(&shipped), ["postgres.auth.auth_query"], "only an example is left out");
    assert_eq!(changed_keys(shipped), [""; 0]);
}

#[test]
fn the_settings_reference_gives_every_key_and_its_default() {
    let pages = ["docs/settings.md", "docs/forwarding.md", "docs/recovery.md"].map(read).concat();
    // By the heading above it: a row's key, and its cells.
    let (mut rows, mut heading) = (Vec::new(), "");
    for line in pages.lines() {
        heading = if line.starts_with('#') { line } else { heading };
        let cells = Vec::from_iter(line.split('|').skip(1).map(|cell| cell.trim_matches([' ', '†'])));
        rows.extend((cells.len() > 3).then_some((heading, cells)));
    }
    let all = GATEWAYS.to_owned() + OPTIONAL_SECTIONS;
    let settings = load(&all, &[]);
    let defaults = values(settings.clone());
    for key in unset(&settings).into_iter().filter(|key| !key.ends_with("auth_query")) {
        let (section, name) = key.rsplit_once('.').unwrap();
        let (title, subsection) = match section.split_once('.').unwrap_or((section, "")) {
            ("dependencies", _) => ("## Dependencies".to_owned(), ""),
            ("forward[0]", _) => ("## Forwarding".to_owned(), ""),
            ("recovery[0]", _) => ("# Recovering".to_owned(), ""),
            ("amqp", "tls" | "server_tls") => ("`[amqp]`".to_owned(), &section[5..]),
            (_, subsection) => (format!("`[{section}]`"), subsection),
        };
        let names = [format!("`{name}`"), format!("`{subsection}.{name}`")];
        let row = rows.iter().find(|(heading, cells)| heading.contains(&title) && names.contains(&cells[0].into()));
        let cells = &row.unwrap_or_else(|| panic!("{key} is not documented")).1;
        let documented = cells[if subsection == "quick" { 2 } else { 1 }].trim_matches('`');

        // Read as a setting, since one value can be written in several ways.
        let mut file: toml::Table = all.parse().unwrap();
        let table = section.split('.').fold(&mut file, |table, part| {
            match table.entry(part.trim_end_matches("[0]")).or_insert(toml::Table::new().into()) {
                toml::Value::Array(tables) => tables[0].as_table_mut().unwrap(),
                table => table.as_table_mut().unwrap(),
            }
        });
        table.insert(name.into(), documented.parse().unwrap_or_else(|_| panic!("{key}: {documented}")));
        assert_eq!(values(load(&file.to_string(), &[]))[key], defaults[key], "{key}");
    }
}

#[test]
fn compose_and_its_example_agree_and_change_only_what_containers_need() {
    let (compose, example) = (read("deploy/compose.yaml"), read("deploy/.env.example"));
    let fallbacks = compose.split("${").skip(1).map(|rest| rest.split_once('}').unwrap().0.split_once(":-").unwrap());
    let listed = example.lines().filter(|line| !line.starts_with('#')).filter_map(|line| line.split_once('='));
    assert_eq!(BTreeSet::from_iter(fallbacks), BTreeSet::from_iter(listed));

    let variables = compose.lines().map(str::trim).filter(|line| line.starts_with("RIPRAP_"));
    let environment = Vec::from_iter(variables.map(|line| {
        let (name, value) = line.split_once(": ").unwrap();
        (name, value.rsplit(":-").next().unwrap().trim_matches(['"', '}']))
    }));
    assert_eq!(
        changed_keys(load(GATEWAYS, &environment)),
        ["admin.token", "amqp.servers", "postgres.auth.allow_cleartext", "postgres.servers"]
    );
}

#[test]
fn the_config_map_changes_only_what_a_cluster_needs_and_pods_outlast_their_shutdown() {
    let folder = Folder::new();
    ["tls.crt", "tls.key", "token"].into_iter().for_each(|name| drop(folder.write(name, "secret")));
    let mounted = folder.path().to_str().unwrap();
    let map = read("deploy/kubernetes/configmap.yaml");
    let file = map.split_once("proxy.toml: |").unwrap().1;
    let settings = load(&file.replace("/etc/riprap-tls", mounted).replace("/etc/riprap-admin", mounted), &[]);

    let shutdown = settings.runtime.shutdown_delay.get().unwrap() + settings.runtime.shutdown_timeout.get().unwrap();
    let deployment = read("deploy/kubernetes/deployment.yaml");
    let grace = deployment.lines().find_map(|line| line.trim().strip_prefix("terminationGracePeriodSeconds: "));
    assert!(grace.unwrap().parse::<u64>().unwrap() > shutdown.as_secs());
    assert_eq!(
        changed_keys(settings).join(" "),
        "admin.listen admin.peers admin.token_file amqp.listen amqp.servers postgres.listen postgres.servers \
         postgres.tls.cert postgres.tls.key runtime.log_format runtime.shutdown_delay runtime.workers"
    );
}

/// The names in `text` that start as a metric's does, each after `opening`.
fn metrics(text: &str, opening: &str) -> BTreeSet<String> {
    let name = |rest: &str| rest.chars().take_while(|it| it.is_ascii_lowercase() || *it == '_').collect::<String>();
    let start = format!("{opening}riprap_");
    let names = text.split(&start).skip(1).map(name);
    names.map(|name| name.trim_end_matches("_bucket").trim_end_matches("_count").to_owned()).collect()
}

fn sources(folder: &Path) -> String {
    let read = |path: &Path| if path.is_dir() { sources(path) } else { fs::read_to_string(path).unwrap() };
    fs::read_dir(folder).unwrap().map(|entry| read(&entry.unwrap().path())).collect()
}

#[test]
fn alerts_panels_and_docs_name_only_metrics_that_exist() {
    let source: String = sources(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src")).split_whitespace().collect();
    // By a macro of the recorder, or by a method of one scrape's exposition.
    let source = source.replace("!(", "(");
    let registered = ["counter", "gauge", "histogram"].map(|kind| metrics(&source, &format!("{kind}(\"")));
    let registered = BTreeSet::from_iter(registered.into_iter().flatten());
    assert_eq!(metrics(&read("docs/monitoring.md"), "\n| `"), registered);
    for path in ["deploy/prometheus/alerts.yml", "deploy/grafana/dashboard.json"] {
        let named = metrics(&read(path), "");
        assert!(!named.is_empty() && named.is_subset(&registered), "{path}: {:?}", &named - &registered);
    }
}

/// Whether the source has a unit test with this path.
fn is_unit_test(path: &str) -> bool {
    let Some((module, name)) = path.rsplit_once("::") else { return false };
    let stem = Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(module.replace("::", "/"));
    let source =
        [stem.with_extension("rs"), stem.join("mod.rs")].into_iter().find_map(|it| fs::read_to_string(it).ok());
    source.is_some_and(|source| source.contains(&format!("#[test]\nfn {name}(")))
}

#[tokio::test]
async fn each_guarantee_names_tests_that_exist_and_run() {
    let list = async |options: &[&str]| {
        let output = run(Command::new(std::env::current_exe().unwrap()).arg("--list").args(options)).await;
        BTreeSet::from_iter(output.lines().filter_map(|line| Some(format!("{}::", line.strip_suffix(": test")?))))
    };
    let end_to_end = &list(&[]).await - &list(&["--ignored"]).await;
    // A test with several cases is a module.
    let exists = |name| is_unit_test(name) || end_to_end.iter().any(|test| test.starts_with(&format!("{name}::")));

    let page = read("docs/guarantees.md");
    let (promises, tests) = page.split_once("\n## Tests\n").unwrap();
    let tests = BTreeMap::from_iter(tests.split("\n### ").skip(1).map(|section| section.split_once('\n').unwrap()));
    for (promise, section) in &tests {
        let names = Vec::from_iter(section.lines().filter_map(|line| line.strip_prefix("- `")?.split('`').next()));
        assert!(!names.is_empty(), "\"{promise}\" names no test");
        assert_eq!(Vec::from_iter(names.into_iter().filter(|name| !exists(*name))), [""; 0], "no such tests");
    }
    let promises = Vec::from_iter(promises.lines().filter_map(|line| line.strip_prefix("| **")?.split("**").next()));
    assert!(!promises.is_empty());
    for promise in promises {
        let without_links: String = promise.split("](").enumerate().map(without_target).collect();
        let heading = without_links.replace('[', "");
        assert!(tests.contains_key(heading.trim_end_matches('.')), "\"{heading}\" has no heading under Tests");
    }
}

/// Each piece of text but the first starts with the target of a link.
fn without_target((place, piece): (usize, &str)) -> &str {
    piece.split_once(')').filter(|_| place > 0).map_or(piece, |(_, rest)| rest)
}
