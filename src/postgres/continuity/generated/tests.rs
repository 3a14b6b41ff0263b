//! The keeper against a model of one table. The end-to-end tests run its SQL on real servers.

use proptest::prelude::*;

use super::*;
use crate::net::Buffer;
use crate::postgres::sql::Encoding;
use crate::postgres::wire::frontend::{Message, NO_TYPES};
use crate::postgres::wire::{SqlState, backend, frames, text, write};

/// Has the table `(id, name, at)`, where `id` draws from a sequence.
struct Server {
    /// The latest value drawn.
    latest: i64,
    increment: i64,
    cache: u8,
    is_unique: bool,
    may_draw: bool,
    at_default: &'static str,
    may_have_lost_wal: bool,
    run: Arc<Run>,
    statements: Vec<String>,
}

impl Default for Server {
    fn default() -> Self {
        Self {
            latest: 100,
            increment: 1,
            cache: 1,
            is_unique: true,
            may_draw: true,
            at_default: "now()",
            may_have_lost_wal: false,
            run: Arc::default(),
            statements: Vec::new(),
        }
    }
}

impl Server {
    fn after_crash(latest: i64) -> Self {
        Self { latest, is_unique: false, may_have_lost_wal: true, ..Self::default() }
    }

    /// `seen` has rows such as `1,a`, and a `;` for each CommandComplete, separated by spaces.
    fn keeper(&self, sql: &[u8], dialect: Dialect, seen: &str) -> Option<Keeper> {
        let mut replies = Buffer::default();
        for reply in seen.split(' ') {
            let fields = reply.split(',').map(|field| [&(field.len() as u32).to_be_bytes(), field.as_bytes()].concat());
            let fields: Vec<_> = fields.collect();
            match reply {
                ";" => backend::command_complete(&mut replies, "DONE"),
                _ => write(&mut replies, b'D', &[&(fields.len() as u16).to_be_bytes(), &fields.concat()]),
            }
        }
        let (may_have_lost_wal, run) = (self.may_have_lost_wal, self.run.clone());
        Keeper::new(Seen {
            sql,
            dialect,
            types: NO_TYPES,
            parameters: None,
            replies: &replies,
            may_have_lost_wal,
            has_its_wal: false,
            run,
        })
    }

    fn start(&self, sql: &str, seen: &str) -> Keeper {
        self.keeper(sql.as_bytes(), Dialect::default(), seen).unwrap()
    }

    fn answer(&mut self, request: &[u8]) -> Vec<Row> {
        let mut rows = Vec::new();
        for frame in frames(request) {
            let Some((Message::Parse { sql, .. }, _)) = Message::first(frame.raw).unwrap() else { continue };
            let sql = text(sql).into_owned();
            let draws = match sql.rsplit_once(" LIMIT ") {
                Some((_, limit)) if sql.starts_with("WITH RECURSIVE") => limit.parse().unwrap(),
                _ => usize::from(sql.starts_with("INSERT")),
            };
            for _ in 0..draws {
                self.latest += self.increment;
                rows.push(self.latest.to_string());
            }
            if sql.starts_with("WITH target") {
                let flag = |flag| if flag { 't' } else { 'f' };
                let (is_unique, may_draw) = (flag(self.is_unique), flag(self.may_draw));
                rows.extend([
                    format!("id|9|20|int8|nextval('s')|{is_unique}|1|2|{}|{}|{may_draw}|t", self.increment, self.cache),
                    "name|9|25|text||f|1|||||".into(),
                    format!("at|9|1082|date|{}|f|1|||||", self.at_default),
                ]);
            }
            self.statements.push(sql);
        }
        let field = |field: &str| (!field.is_empty()).then(|| field.into());
        rows.iter().map(|row| row.split('|').map(field).collect()).collect()
    }

    /// The next step that needs no answer.
    fn finish(&mut self, keeper: &mut Keeper) -> Step {
        loop {
            match keeper.next() {
                Step::Run(request) => keeper.answered(Ok(self.answer(&request))),
                step => return step,
            }
        }
    }

    /// The SQL that is sent, with riprap's longer phrases cut short.
    fn replay(&mut self, sql: &str, seen: &str) -> String {
        match self.keeper(sql.as_bytes(), Dialect::default(), seen).map(|mut keeper| self.finish(&mut keeper)) {
            Some(Step::Send(Some(sql))) => text(&sql)
                .replace("OVERRIDING SYSTEM VALUE", "OSV")
                .replace("pg_catalog.", "")
                .replace("row_number() OVER ()", "n"),
            None | Some(Step::Send(None)) => "unchanged".into(),
            Some(_) => "given up".into(),
        }
    }

    fn keeps(&mut self, seen: &str) -> bool {
        self.replay(INSERT, seen).contains("OSV")
    }
}

const INSERT: &str = "INSERT INTO t (name) VALUES ('a') RETURNING id";

#[track_caller]
fn check(sql: &str, seen: &str, expected: &str) {
    assert_eq!(Server::default().replay(sql, seen), expected, "for {sql}");
}

#[test]
fn values_are_added_and_every_other_byte_stays() {
    check(
        "/* ( */ insert InTo s.\"T\"AS x(name -- )\n)VALUES('a)' /*,*/),($$,$$\n)returning x.id AS \"a\", 1, at b; --",
        "1,1,x 2,1,y ;",
        "/* ( */ insert InTo s.\"T\"AS x(name -- )\n, \"id\", \"at\")OSV VALUES('a)' /*,*/, '1', 'x'),\
         ($$,$$\n, '2', 'y')returning x.id AS \"a\", 1, at b; --",
    );
    check(
        "INSERT INTO t DEFAULT VALUES RETURNING id, id",
        "1,1 ;",
        "INSERT INTO t (\"id\") OSV  VALUES ('1') RETURNING id, id",
    );
    check(
        "WITH w AS (SELECT 1) INSERT INTO t (name) OVERRIDING SYSTEM VALUE VALUES (ARRAY[1,2]) RETURNING id::text",
        "1 ;",
        "WITH w AS (SELECT 1) INSERT INTO t (name, \"id\") OSV VALUES (ARRAY[1,2], '1') RETURNING id::text",
    );
}

#[test]
fn only_a_cell_that_says_default_is_replaced() {
    check(
        "INSERT INTO t (name, id) VALUES (DEFAULT, DEFAULT), ('b', $1) RETURNING id, name",
        "1,a 5000000,b ;",
        "INSERT INTO t (name, id) OSV VALUES (DEFAULT, '1'), ('b', $1) RETURNING id, name",
    );
    check(
        "INSERT INTO t VALUES (default, 'a') RETURNING t.*",
        "1,a,x ;",
        "INSERT INTO t (\"id\", \"name\", \"at\") OSV VALUES ('1', 'a', 'x') RETURNING t.*",
    );
}

#[test]
fn a_query_gets_its_values_by_row_number_and_its_untyped_items_keep_their_types() {
    check(
        "INSERT INTO t (at, name) SELECT $1 AS a, 'x' FROM u ORDER BY b RETURNING id",
        "1 2 ;",
        "INSERT INTO t (at, name, \"id\") OSV SELECT source.*, (CAST(ARRAY['1', '2'] AS int8[]))[n] \
         FROM (SELECT $1 ::date AS a, 'x' ::text FROM u ORDER BY b ) AS source RETURNING id",
    );
    check(
        "INSERT INTO t (SELECT 1, NULL) RETURNING at",
        "x ;",
        "INSERT INTO t (\"id\", \"name\", \"at\") OSV SELECT source.*, (CAST(ARRAY['x'] AS date[]))[n] \
         FROM ((SELECT 1, NULL::text ) ) AS source RETURNING at",
    );
}

#[test]
fn rows_that_the_client_has_not_seen_get_new_values() {
    check(
        "INSERT INTO t (name) VALUES ('a'), ('b') RETURNING id",
        "1",
        "INSERT INTO t (name, \"id\") OSV VALUES ('a', '1'), ('b', DEFAULT) RETURNING id",
    );
    let sql = Server::default().replay("INSERT INTO t (name) TABLE u RETURNING id", "1");
    assert!(sql.contains("COALESCE((CAST(ARRAY['1'] AS int8[]))[n], CAST(nextval('s') AS int8))"), "{sql}");
}

#[test]
fn a_lone_nextval_keeps_its_name_and_its_parameters() {
    let value = "COALESCE((CAST(ARRAY['7'] AS int8[]))[n],";
    check("select nextval ('s');", "7 ;", &format!("select {value} nextval ('s')) AS \"nextval\";"));
    check("SELECT nextval($1) id", "7 ;", &format!("SELECT {value} nextval($1)) id"));
}

#[test]
fn each_statement_of_a_query_gets_its_own_rows() {
    let sql = Server::default().replay(&format!(";{INSERT}; SELECT 1;; {INSERT}"), "1 ; 9 ; 2 ;");
    let checked = "CASE WHEN oideq(to_regclass('\"t\"')::oid, '9') THEN CAST('2' AS int8) END";
    let insert = |value| format!("INSERT INTO t (name, \"id\") OSV VALUES ('a', {value}) RETURNING id");
    assert_eq!(sql, format!(";{}; SELECT 1;; {}", insert("'1'"), insert(checked)));
}

#[test]
fn other_statements_are_unchanged() {
    for (sql, seen) in [
        ("INSERT INTO t (name) VALUES ('a') ON CONFLICT DO NOTHING RETURNING id", "1 ;"),
        ("INSERT INTO t (id) OVERRIDING USER VALUE VALUES (DEFAULT) RETURNING id", "1 ;"),
        ("INSERT INTO t (id) VALUES (1) RETURNING id", "1 ;"),
        ("INSERT INTO t (name) VALUES ('a'), ('skipped') RETURNING id", "1 ;"),
        ("INSERT INTO t VALUES ((f()).*, DEFAULT) RETURNING *", "1,a,x ;"),
        ("INSERT INTO t SELECT * FROM u RETURNING *", "1,a,x ;"),
        ("INSERT INTO t DEFAULT VALUES RETURNING id + 1, id isnull, -id, f(id)", "1,1,1,1 ;"),
        ("INSERT INTO t DEFAULT VALUES RETURNING (f()).*, id", "1,2 ;"),
        ("INSERT INTO t DEFAULT VALUES RETURNING *", "1,a ;"),
        ("WITH i AS (INSERT INTO t DEFAULT VALUES RETURNING id) SELECT id FROM i", "1 ;"),
        ("ALTER TABLE t ALTER id SET DEFAULT f(); INSERT INTO t DEFAULT VALUES RETURNING id", "; 1 ;"),
        ("SELECT setval('s', 1); INSERT INTO t DEFAULT VALUES RETURNING id", "1 ; 2 ;"),
        ("UPDATE t SET id = DEFAULT RETURNING id", "1 ;"),
        ("SELECT nextval('s') + 1", "1 ;"),
        ("SELECT nextval(f())", "1 ;"),
        ("SELECT mine.nextval('s')", "1 ;"),
    ] {
        check(sql, seen, "unchanged");
    }
}

#[test]
fn only_a_default_that_is_just_the_time_or_a_uuid_is_kept() {
    let keeps = |at_default| {
        Server { at_default, ..Server::default() }.replay("INSERT INTO t VALUES (1) RETURNING at", "x ;") != "unchanged"
    };
    for default in [
        "CURRENT_TIMESTAMP(3)",
        "(now() AT TIME ZONE 'utc'::text)",
        "timezone('utc'::text, statement_timestamp())",
        "(extensions.uuid_generate_v4())::character varying(36)",
    ] {
        assert!(keeps(default), "{default}");
    }
    for default in ["", "next_number()", "(now() + '1 day'::interval)", "f(now())", "random()", "'now()'::text"] {
        assert!(!keeps(default), "{default}");
    }
}

#[test]
fn values_and_names_stay_text() {
    check(
        "INSERT INTO t VALUES (1) RETURNING at",
        "');$v$\\$v ;",
        "INSERT INTO t (\"id\", \"at\") OSV VALUES (1, $vv$');$v$\\$v$vv$) RETURNING at",
    );
    let mut server = Server::default();
    server.replay("INSERT INTO \"a'\"\"b\" DEFAULT VALUES RETURNING id", "1 ;");
    assert!(server.statements[0].contains("to_regclass($v$\"a'\"\"b\"$v$)"));
}

#[test]
fn half_of_a_character_is_not_taken_for_a_backslash() {
    let (mut server, dialect) = (Server::default(), Dialect { standard_strings: false, encoding: Encoding::ShiftJis });
    let mut keeper = server.keeper(b"INSERT INTO t (name) VALUES ('\x95\\') RETURNING id", dialect, "1 ;").unwrap();
    let expected = b"INSERT INTO t (name, \"id\") OVERRIDING SYSTEM VALUE VALUES ('\x95\\', '1') RETURNING id";
    assert_eq!(server.finish(&mut keeper), Step::Send(Some(expected.into())));
}

#[test]
fn a_sequence_that_went_back_is_drawn_up_to_the_kept_value_and_no_further() {
    for (increment, may_draw) in [(1, true), (1, false), (50, true), (-3, true), (-3, false)] {
        let mut server = Server { increment, may_draw, ..Server::after_crash(0) };
        assert!(server.keeps(&format!("{} ;", 70 * increment)));
        assert_eq!(server.latest, 70 * increment);
        assert_eq!(server.statements.last().unwrap(), "DISCARD SEQUENCES");
    }
}

#[test]
fn a_sequence_that_is_too_far_behind_is_left_there() {
    for (may_draw, seen) in [(true, "10002 ;"), (false, "1001 ;"), (true, "9223372036854775807 ;")] {
        let mut server = Server { may_draw, ..Server::after_crash(0) };
        assert_eq!((server.replay(INSERT, seen).as_str(), server.latest), ("given up", 1));
    }
}

#[test]
fn a_value_that_a_stranger_may_have_drawn_needs_a_unique_index_and_no_cache() {
    assert!(!Server::after_crash(40).keeps("7 ;"));
    assert!(Server { is_unique: true, ..Server::after_crash(40) }.keeps("7 ;"));
    assert!(!Server { is_unique: true, cache: 20, ..Server::after_crash(40) }.keeps("7 ;"));
    assert!(Server { may_have_lost_wal: false, ..Server::after_crash(40) }.keeps("7 ;"));
    let mut restarted = Server { may_have_lost_wal: false, ..Server::after_crash(7) };
    assert_eq!(restarted.replay("INSERT INTO t (name) TABLE u RETURNING id", "7 8 9 ;"), "given up");
}

#[test]
fn a_value_that_another_replay_drew_is_kept_once_and_only_in_that_run() {
    let mut server = Server::after_crash(0);
    assert!(server.keeps("9 ;"));
    assert!(!Server::after_crash(9).keeps("7 ;"));
    assert!(server.keeps("7 ;"));
    assert!(!server.keeps("7 ;"));
    assert!(!server.keeps("9 ;"));
}

#[test]
fn a_replay_waits_a_while_for_the_values_that_another_is_drawing() {
    let run = |server: &mut Server, keeper: &mut Keeper| match keeper.next() {
        Step::Run(request) => server.answer(&request),
        step => panic!("{step:?}"),
    };
    for is_answered in [true, false] {
        let mut server = Server::after_crash(0);
        let (mut slow, mut fast) = (server.start(INSERT, "9 ;"), server.start(INSERT, "1 ;"));
        let columns = run(&mut server, &mut slow);
        slow.answered(Ok(columns));
        let drawn = run(&mut server, &mut slow);
        while !server.statements.last().unwrap().contains("pg_sleep") {
            let rows = run(&mut server, &mut fast);
            fast.answered(Ok(rows));
        }
        if is_answered {
            slow.answered(Ok(drawn));
        }
        assert_eq!(matches!(server.finish(&mut fast), Step::Send(Some(_))), is_answered);
    }
}

#[test]
fn currval_is_refused_only_after_a_value_from_a_sequence() {
    check(&format!("{INSERT}; SELECT pg_catalog.lastval()"), "1 ; 1 ;", "given up");
    let mut server = Server::default();
    for (field, expected) in [("id", true), ("at", false)] {
        let mut keeper = server.start(&format!("INSERT INTO t DEFAULT VALUES RETURNING {field}"), "1 ;");
        assert!(matches!(server.finish(&mut keeper), Step::Send(Some(_))));
        assert_eq!(keeper.keeps_sequence_value(), expected);
    }
}

#[test]
fn an_error_in_a_request_of_the_keeper_ends_the_replay() {
    let mut keeper = Server::default().start(INSERT, "1 ;");
    assert!(matches!(keeper.next(), Step::Run(_)));
    keeper.answered(Err(Notice::error(SqlState::QUERY_CANCELED, "timeout")));
    assert_eq!(keeper.next(), Step::GiveUp(Hindrance::GeneratedValue));
}

proptest! {
    #[test]
    fn any_tokens_in_an_insert_are_survived(
        words in prop::collection::vec(prop::sample::select(
            "( ) ( ) , ; . * [ ] - id name 'a' $1 U&\"x\" values default select from as returning null nextval"
                .split(' ').collect::<Vec<_>>()
        ), 0..12),
        before in prop::sample::select(vec!["", "(name)", "(name) VALUES (", "(id) SELECT", "VALUES (DEFAULT"]),
        after in prop::sample::select(vec!["", ")"]),
    ) {
        Server::default().replay(&format!("INSERT INTO t {before} {} {after} RETURNING id", words.join(" ")), "1 ;");
    }
}
