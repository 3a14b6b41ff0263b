//! Each setting of a file from the release has the value that it had then.

use std::collections::BTreeMap;

use super::{output_of, recorded};
use crate::cli::riprap;
use crate::harness::{Certificate, Folder};

type Values = BTreeMap<String, String>;

/// The defaults that CHANGELOG.md says have changed.
const NEW_DEFAULTS: [(&str, &str); 1] = [("postgres.auth.login_cache", "\"1s\"")];

/// A folder with the files that the settings name.
fn folder() -> Folder {
    let (folder, certificate) = (Folder::new(), Certificate::new("localhost"));
    folder.write("server.crt", certificate.cert_pem);
    folder.write("server.key", certificate.key_pem);
    folder.write("root.crt", certificate.ca_pem);
    folder.write("secret", "open-sesame\n");
    folder.write("userlist.txt", "\"app\" \"secret\"\n");
    folder.write("broker-url", "amqps://app:secret@127.0.0.1:5671/\n");
    folder.write("database-url", "postgres://app:secret@127.0.0.1:5432,127.0.0.1:5433/app?sslmode=require\n");
    folder
}

/// The settings in the output of `riprap check`, without their sources.
fn values(output: &str) -> Values {
    let settings = output.lines().take_while(|line| !line.is_empty());
    let settings = settings.map(|line| line.rsplit_once(" # ").map_or(line, |(setting, _)| setting.trim_end()));
    settings.map(|line| line.split_once(" = ").unwrap()).map(|(key, value)| (key.into(), value.into())).collect()
}

async fn check(file: &str, environment: Values) -> Values {
    let folder = folder();
    folder.write("proxy.toml", file);
    let mut command = riprap(&["check", "--config", "proxy.toml"]);
    command.current_dir(folder.path()).envs(environment);
    values(&output_of(command).await.replace(&format!("{}/", folder.path().display()), ""))
}

#[track_caller]
fn assert_includes(now: &Values, then: &Values) {
    assert!(then.len() > 40, "{then:?}");
    let changed = then.iter().filter(|(key, value)| now.get(*key) != Some(value));
    let changed = changed.map(|(key, value)| format!("{key} was {value}, and is {:?}", now.get(key)));
    assert_eq!(Vec::from_iter(changed), [""; 0]);
}

#[tokio::test]
async fn its_settings_files_open_whole() {
    for name in ["proxy", "every-key"] {
        let now = check(&recorded(&format!("{name}.toml")), Values::new()).await;
        assert_includes(&now, &values(&recorded(&format!("{name}.checked"))));
    }
}

#[tokio::test]
async fn only_the_defaults_in_the_changelog_have_changed() {
    let now = check(&recorded("defaults.toml"), Values::new()).await;
    let mut then = values(&recorded("defaults.checked"));
    then.extend(NEW_DEFAULTS.map(|(key, value)| (key.into(), value.into())));
    assert_includes(&now, &then);
}

/// Moves each key of `table` that is outside a list of tables to a variable.
fn move_to_variables(prefix: &str, table: &mut toml::Table, variables: &mut Values) {
    let text = |value: &toml::Value| value.as_str().map_or_else(|| value.to_string(), String::from);
    table.retain(|key, value| {
        let name = format!("{prefix}{}", key.to_uppercase());
        let value = match value {
            toml::Value::Table(inner) => {
                move_to_variables(&format!("{name}__"), inner, variables);
                return true;
            }
            toml::Value::Array(items) if items.iter().any(toml::Value::is_table) => return true,
            toml::Value::Array(items) => Vec::from_iter(items.iter().map(text)).join(","),
            other => text(other),
        };
        variables.insert(name, value);
        false
    });
}

#[tokio::test]
async fn its_environment_variables_set_the_same_keys() {
    let (mut file, mut variables) = (recorded("every-key.toml").parse().unwrap(), Values::new());
    move_to_variables("RIPRAP_", &mut file, &mut variables);
    assert_eq!(variables["RIPRAP_POSTGRES__AUTH__LOGIN_CACHE"], "5s");
    assert_includes(&check(&file.to_string(), variables).await, &values(&recorded("every-key.checked")));
}
