//! Rules against clients. `tests/e2e/logins/rules.rs` compares the matching with Postgres's own.

use std::fs;

use super::*;

const DEBIAN: &str = "# DO NOT DISABLE!
local   all             postgres                                peer

# TYPE  DATABASE        USER            ADDRESS                 METHOD
local   all             all                                     peer
host    all             all             127.0.0.1/32            scram-sha-256
host    all             all             ::1/128                 scram-sha-256
local   replication     all                                     peer
host    replication     all             127.0.0.1/32            scram-sha-256
";

fn client<'a>(user: &'a str, database: &'a str, address: &str) -> Client<'a> {
    let database = (!database.is_empty()).then_some(database.as_bytes());
    Client { user: user.as_bytes(), database, address: address.parse().ok(), is_tls: false, facts: Facts::default() }
}

fn parse(rules: &str) -> Hba {
    Hba::parse(rules.as_bytes(), b"").unwrap()
}

fn place(hba: &Hba, client: &Client<'_>) -> Option<String> {
    Some(hba.find(client).unwrap()?.place().to_string().rsplit('/').next().unwrap().to_owned())
}

fn matches(rule: &str, client: &Client<'_>) -> Result<bool, Missing> {
    parse(&format!("{rule} md5")).find(client).map(|rule| rule.is_some())
}

#[test]
fn the_first_match_wins_however_the_file_was_saved() {
    let utf16 = format!("\u{feff}{DEBIAN}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let saved = [
        DEBIAN.into(),
        format!("\u{feff}{DEBIAN}").replace('\n', "\r\n").into(),
        DEBIAN.replace('\n', "\r").into(),
        utf16,
    ];
    let file = tempfile::NamedTempFile::new().unwrap();
    for text in saved {
        fs::write::<_, Vec<u8>>(&file, text).unwrap();
        let hba = Hba::load(file.path(), None).unwrap();
        for (user, database, address, line) in [
            ("postgres", "app", "unix", Some("2")),
            ("app", "app", "unix", Some("5")),
            ("app", "app", "127.0.0.1", Some("6")),
            ("app", "app", "::1", Some("7")),
            ("app", "", "unix", Some("8")),
            ("app", "", "127.0.0.1", Some("9")),
            ("app", "", "::1", None),
            ("app", "app", "127.0.0.2", None),
        ] {
            let found = place(&hba, &client(user, database, address));
            assert_eq!(found.as_ref().and_then(|it| it.rsplit(' ').next()), line, "{user} {database} {address}");
        }
    }
}

#[test]
fn names_and_addresses_match_as_in_postgres() {
    for (rule, user, database, address, expected) in [
        (r#"local "a b","c""d" all"#, "u", "c\"d", "unix", true),
        ("local a , b u ,v", "v", "b", "unix", true),
        (r#"local "all" all"#, "u", "d", "unix", false),
        (r#"local all "+staff""#, "+staff", "d", "unix", true),
        (r#"local "@list" "a#b""#, "a#b", "@list", "unix", true),
        ("local ALL all", "u", "d", "unix", false),
        ("local all \\\n  u", "u", "d", "unix", true),
        ("local replication all", "u", "replication", "unix", false),
        (r#"local "/^db\d{1,2}$" /_ro$"#, "app_ro", "db12", "unix", true),
        (r#"local "/^db\d{1,2}$" all"#, "u", "db123", "unix", false),
        ("local /. all", "u", "", "unix", false),
        ("local /(?i)^[[:alpha:]]+$ /^a.b$", "a\nb", "App", "unix", true),
        ("local all /^..$", "é", "d", "unix", true),
        ("host all all 10.1.2.3/8", "u", "d", "10.9.9.9", true),
        ("host all all 10.0.0.1 255.0.0.255", "u", "d", "10.9.9.1", true),
        ("host all all 10.0.0.1 255.0.0.255", "u", "d", "10.0.0.2", false),
        ("host all all 0.0.0.0/0", "u", "d", "::1", false),
        ("host all all ::/0", "u", "d", "10.0.0.1", false),
        ("host all all fe80::1%eth0/64", "u", "d", "fe80::2", true),
        ("host all all 2001:db8:: ffff:ffff::", "u", "d", "2001:db9::1", false),
        ("host all all all", "u", "d", "unix", false),
        ("hostgssenc all all all", "u", "d", "::1", false),
        ("hostnogssenc all all all", "u", "d", "::1", true),
    ] {
        assert_eq!(matches(rule, &client(user, database, address)), Ok(expected), "{rule}");
    }
}

#[test]
fn a_fact_is_asked_for_only_if_the_answer_depends_on_it() {
    let mut client = client("u", "d", "10.0.0.2");
    let name = Err(Missing::HostName("10.0.0.2".parse().unwrap()));
    let cases = [
        ("host other +staff .example.com", Ok(false), false),
        ("host all +other,u all", Ok(true), true),
        ("host all +staff all", Err(Missing::Roles), true),
        ("host samerole all all", Err(Missing::Roles), false),
        ("host all all .Example.com", name, true),
        ("host all all example.com", name, false),
        ("host all all samehost", Err(Missing::Interfaces), false),
        ("host all all samenet", Err(Missing::Interfaces), true),
    ];
    cases.iter().for_each(|(rule, before, _)| assert_eq!(matches(rule, &client), *before, "{rule}"));
    client.facts = Facts {
        host_name: Some(Some("app.EXAMPLE.com".into())),
        interfaces: Some(vec!["10.0.0.1/24".parse().unwrap()]),
        roles: Some(Roles::new([b"staff"[..].into()].into())),
    };
    cases.iter().for_each(|(rule, _, after)| assert_eq!(matches(rule, &client), Ok(*after), "{rule}"));
}

#[test]
fn other_files_are_read_in_place_and_named_in_errors() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, text: &str| fs::write(folder.path().join(name), text).unwrap();
    fs::create_dir(folder.path().join("conf d")).unwrap();
    write("main", "include_if_exists absent\nlocal all @empty reject\ninclude_dir \"conf d\"\ninclude last");
    write("empty", "# nobody\n");
    write("conf d/2.conf", "local all a,b,c trust");
    write("conf d/10.conf", "\nlocal all @names trust");
    write("conf d/names", "# staff\nz @more\n");
    write("conf d/more", "y, a\r\n");
    write("conf d/.hidden.conf", "nonsense");
    write("last", "local all all reject");
    let load = || Hba::load(&folder.path().join("main"), None);
    for (user, expected) in [("a", "10.conf, line 2"), ("b", "2.conf, line 1"), ("d", "last, line 1")] {
        assert_eq!(place(&load().unwrap(), &client(user, "d", "unix")).unwrap(), expected);
    }
    for (text, expected) in [
        ("\nlocal all all ldap", "last, line 2: riprap cannot enforce"),
        ("include last", "last, line 1: files are nested"),
        ("local all @absent trust", "last, line 1: cannot read"),
        ("include_dir absent", "last, line 1: cannot read"),
    ] {
        write("last", text);
        let error = load().unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn a_rule_that_cannot_be_enforced_names_its_line_and_the_cause() {
    for (rule, cause) in [
        ("HOST all all all md5", "lower case"),
        ("host all all all MD5", "lower case"),
        ("host all all all", "ends before its authentication method"),
        ("host all all md5", "ends before its authentication method"),
        ("host all all 10.0.0.1 md5", "10.0.0.1/32"),
        ("host all all 10.0.0.0/33 md5", "CIDR mask"),
        ("host all all 10.0.0.300 md5", "invalid address"),
        ("host all all 010.0.0.0/8 md5", "invalid address"),
        ("host all all db/8 md5", "invalid address"),
        ("host all all ::1 255.0.0.0 md5", "both IPv4"),
        ("host all all ::1/128,::2/128 md5", "exactly one address"),
        ("host all all all ldap ldapbindpasswd=hunter2", "cannot enforce the method ldap"),
        ("host all all all ident", "cannot enforce the method ident"),
        ("host all all all peer", "local sockets"),
        ("host all all all cert", "hostssl"),
        ("host all all all md5 clientcert=verify-ca", "hostssl"),
        ("hostssl all all all md5 clientcert=yes", "verify-ca or verify-full"),
        ("host all all all md5 radiussecrets=hunter2", "cannot enforce the option"),
        ("host all all all md5 hunter2", "name=value"),
        ("host all all all md5 map=m", "only valid for"),
        ("local all all peer map=m", "there is no map"),
        (r#"local "all all trust"#, "not closed"),
        (r"local /a\b all trust", r"\b is not supported"),
        (r"local /(a)\1 all trust", r"\1 is not supported"),
        ("local /(a all trust", "regular expression"),
        ("local all\u{a0}all trust", "no-break space"),
        ("local “app” all trust", "curly quotes"),
        ("l\0o\0", "UTF-16"),
    ] {
        let error =
            Hba::parse(format!("local all \\\n all trust\n\n{rule}\n").as_bytes(), b"").unwrap_err().to_string();
        assert!(error.starts_with("pg_hba.conf, line 4: ") && error.contains(cause), "{rule}: {error}");
        assert!(!error.contains("hunter2"), "{error}");
    }
    assert!(Hba::parse(b"# none\n", b"").unwrap_err().to_string().contains("no rules"));
}

#[test]
fn a_map_says_who_an_identity_may_be() {
    let maps = br#"m root all
m "Ann Lee" ann
m /^(.*)@example\.com$ staff_\1
m /^ci- /^test_
other bob bob
"#;
    let hba = Hba::parse(b"local all all peer map=m\nlocal all all ident", maps).unwrap();
    let allows = |rule: usize, identity: &str, user| {
        hba.allows(&hba.rules()[rule], identity.as_bytes(), &client(user, "d", "unix")).unwrap()
    };
    for (identity, user, expected) in [
        ("root", "anyone", true),
        ("Ann Lee", "ann", true),
        ("ann", "ann", false),
        ("bob", "bob", false),
        ("joé@example.com", "staff_joé", true),
        ("joe@example.com", "staff_ann", false),
        ("ci-1", "test_1", true),
        ("ci-1", "app", false),
    ] {
        assert_eq!(allows(0, identity, user), expected, "{identity} as {user}");
    }
    assert!(allows(1, "bob", "bob") && !allows(1, "root", "bob"));
}
