//! The steps of a survey, and what it gives when it cannot finish.

use crate::postgres::catalog::Folded;
use std::time::Duration;

use super::*;

fn finish(mut survey: Box<Survey>, rows: impl IntoIterator<Item = Row>) -> (Arc<Catalog>, Option<Duration>) {
    rows.into_iter().for_each(|row| survey.row(row));
    match survey.finish() {
        Progress::Done { catalog, cost } => (catalog, cost),
        Progress::Next(_) => panic!("the survey went on"),
    }
}

fn fallback(progress: Progress) -> Box<Survey> {
    let Progress::Next(survey) = progress else { panic!("the survey ended") };
    survey
}

#[test]
fn the_catalog_is_read_again_only_when_its_fingerprint_changes() {
    let schema = Schema::default().plpgsql("f", "set a.b = 1");
    let (first, queries) = schema.survey(None);
    assert_eq!(queries, 1);

    let (same, queries) = schema.survey(Some(first.clone()));
    assert!(Arc::ptr_eq(&first, &same) && queries == 1);

    let (harmless, queries) = schema.clone().tables("t").plpgsql("g", "return 1").survey(Some(same));
    assert!(!Arc::ptr_eq(&first, &harmless) && queries == 2);
    assert_eq!(harmless.digest(), first.digest());

    let (changed, _) = schema.plpgsql("g", "perform f()").survey(Some(harmless));
    assert_ne!(changed.digest(), first.digest());
}

#[test]
fn a_check_names_the_latest_snapshot_and_reports_the_lower_of_two_costs() {
    let version = |snapshot, end| row(["version", snapshot, "1000", "fingerprint", end, ""]);
    let (catalog, _) = finish(Survey::new(None), [version("-71", "4000")]);
    let check = || Survey::new(Some(catalog.clone()));
    assert!(check().sql().contains("= '-71'"));

    assert_eq!(finish(check(), [version("72", "9000")]).1, Some(Duration::from_millis(3)));
    assert!(check().sql().contains("= '72'"));

    let mut skipped = version("72", "1001");
    skipped[3] = None;
    let (same, cost) = finish(check(), [skipped]);
    assert!(Arc::ptr_eq(&same, &catalog) && cost.is_none());
}

#[test]
fn a_survey_leaves_the_session_as_it_was() {
    for survey in [Survey::new(None), Survey::new(Some(Schema::default().catalog()))] {
        assert_eq!(summary(&facts(&Catalog::default(), survey.sql())), "query parser");
    }
}

#[test]
fn without_a_catalog_whatever_can_run_code_is_unreadable() {
    let names = row(["builtin", "0", "0", &"t\x01".repeat(500_000), "", ""]);
    let mut too_large = Survey::new(None);
    [row(["version", "", "0", "1", "0", ""]), names].into_iter().for_each(|row| too_large.row(row));
    for progress in [too_large.finish(), Survey::new(None).finish(), Survey::new(None).give_up("denied")] {
        let catalog = finish(fallback(progress), [vec![Some(b"f".into())]]).0;
        assert!(catalog.hazards().folded == Folded::Anything && !catalog.hazards().outlives_reset);
        assert!(catalog.failure().is_some());
        assert_ne!(catalog.digest(), Catalog::default().digest());
        all_give(&catalog, "unreadable", &["select 1", "update t set a = 1", "call p()", "analyze"]);
        all_give(&catalog, "!server_code unreadable", &["select dblink_connect('')"]);
        all_give(&catalog, "", &["begin", "commit", "show work_mem"]);
    }
}

#[test]
fn without_a_catalog_state_outlives_a_reset_unless_the_server_says_that_none_can() {
    let fallback = || fallback(Survey::new(None).give_up("denied"));
    let Progress::Done { catalog: unanswered, .. } = fallback().give_up("denied too") else { panic!("no catalog") };
    for catalog in [finish(fallback(), [vec![Some(b"t".into())]]).0, unanswered] {
        assert_eq!(catalog.failure(), Some("denied"));
        all_give(&catalog, "unreadable globals", &["select 1"]);
    }
}

#[test]
fn code_past_a_limit_is_unreadable() {
    let settings: Vec<_> = (0..65).map(|n| format!("set app.n{n} = 1")).collect();
    let mut schema = Schema::default().plpgsql("many", &settings.join(";")).plpgsql("long", "");
    schema.0.last_mut().unwrap()[5] = None;
    let catalog = schema.catalog();
    for sql in ["select many()", "select long()"] {
        assert!(facts(&catalog, sql).effects.unwrap().runs_unreadable, "{sql}");
    }
    assert_eq!(catalog.custom_settings().len(), 65);
}

#[test]
fn custom_settings_are_collected_from_any_language() {
    let schema = Schema::default().plpgsql("f", "new.a := current_setting('App.Read'); set local app.local = t.b");
    let catalog = schema.function("g", "other", r#"plpy.execute(plan, ["app.quoted"])"#).catalog();
    let names: Vec<_> = catalog.custom_settings().iter().map(|name| name.escape_ascii().to_string()).collect();
    assert_eq!(names, ["app.local", "app.read", "app.quoted"]);
}
