//! A bad line gets an error with its file and its line, which never repeats a password.

use super::{SECRET, Setup};

#[test]
fn a_bad_line_is_named_and_not_quoted() {
    for (lines, cause) in [
        ("[databases]\na = host=h password='SECRET", "parameter 2 has a quote that is not closed"),
        ("[databases]\na = password=my SECRET", "parameter 2 is not key=value"),
        ("[databases]\na = password=my SECRET=1", "parameter 2 is unknown"),
        ("[databases]\na = dbname= password=SECRET", "dbname has no value"),
        ("[databases]\na = dbname=a;password=SECRET", "dbname runs into the password"),
        ("[databases]\na = postgres://u:SECRET@h/a", "takes no URL"),
        ("[databases]\na = \"host=h password=SECRET\"", "without quotes"),
        ("[databases]\na = host=u:SECRET@h", "host: write names"),
        ("[databases]\na = host=h port=SECRET", "port: write a whole number"),
        ("[databases]\na = host=h sslmode=require", "is sslmode"),
        ("[databases]\na = host=h pool_sise=1", "did you mean pool_size"),
        ("[databases]\n  password=SECRET", "parameter 1 is not key=value"),
        ("[databases]\n\"app\" \"SECRET\"", "expected [section]"),
        ("[databases]\n\"app = password=SECRET", "quote is not closed"),
        ("[users]\napp = password=SECRET", "parameter 1 is unknown"),
        ("[pgbouncer]\nSECRET", "expected [section]"),
        ("[pgbouncer]\nSECRET==", "expected [section]"),
        ("[pgbouncer]\nlisten_port: 1", "expected [section]"),
        ("[pgbouncer]\nlisten_port = 70000", "listen_port: write a port"),
        ("[pgbouncer]\npool_mode = SECRET", "pool_mode: write one of session"),
        ("[pgbouncer]\nquery_timeout = 30s", "without a unit"),
        ("[pgbouncer]\nauth_type = hba", "needs auth_hba_file"),
        ("[pgbouncer]\n%include missing.ini", "cannot read"),
        ("[pgbouncer]\n%include ./pgbouncer.ini", "cycle"),
        ("\n[SECRET]", "unknown section"),
        ("\nlisten_port = 1", "before any [section]"),
        ("\n[\0p\0", "UTF-8"),
    ] {
        let error = Setup::new(lines.replace("SECRET", SECRET)).error();
        assert!(error.contains("pgbouncer.ini, line 2: ") && error.contains(cause), "{lines}: {error}");
    }
    assert!(Setup::new("").error().contains("has no [pgbouncer]"));
}

#[test]
fn includes_are_bounded_in_depth_and_in_number() {
    let nested = |depth: usize, times: usize| {
        let include = |level: usize| format!("%include {level}.ini\n").repeat(if level > depth { 0 } else { times });
        let main = Setup::new(format!("[pgbouncer]\n{}", include(1)));
        (1..=depth).fold(main, |setup, level| setup.with(&format!("{level}.ini"), include(level + 1)))
    };
    nested(10, 1).import();
    assert!(nested(11, 1).error().contains("10.ini, line 1: includes are nested more than 10 deep"));
    assert!(nested(10, 9).error().contains("more than 1000 files"));
}

#[test]
fn a_bad_user_list_or_a_rule_that_riprap_cannot_enforce_stops_the_import() {
    let ini = "[databases]\n[pgbouncer]\nauth_file = userlist.txt\nauth_type = hba\nauth_hba_file = hba";
    let ldap = format!("local all all md5\nhost all all all ldap ldapbindpasswd={SECRET}");
    assert!(Setup::new(ini).with_users().with("hba", ldap).error().contains("hba, line 2: "));
    assert!(Setup::new(ini).with_users().with("hba", "local all +staff md5").error().contains("hba, line 1: "));
    assert!(Setup::new(ini).with("userlist.txt", format!("\napp {SECRET}")).error().contains("userlist.txt, line 2: "));
}
