//! The SQL lexer, on statements that it can skim and on those that it must follow.

use std::hint::black_box;

use criterion::{Criterion, Throughput};
use riprap::postgres::sql::{Dialect, PinOn, Scanner, scan};

const STATEMENTS: [(&str, &str); 6] = [
    ("select", "SELECT abalance FROM pgbench_accounts WHERE aid = 48213;"),
    ("update", "UPDATE pgbench_accounts SET abalance = abalance + -3117 WHERE aid = 48213;"),
    ("commit", "COMMIT"),
    (
        "from an ORM",
        r#"/* controller='orders' */ SELECT "orders"."id", "orders"."total", lower("users"."email") FROM "orders"
        INNER JOIN "users" ON ("orders"."user_id" = "users"."id") WHERE "orders"."state" IN ('paid', 'sent')
        AND "orders"."created_at" > $1::timestamptz ORDER BY "orders"."created_at" DESC LIMIT 21"#,
    ),
    ("set_config", "SELECT set_config('app.tenant', 'acme', false)"),
    ("block", "DO $$ BEGIN IF NOT EXISTS (SELECT 1 FROM jobs) THEN INSERT INTO jobs VALUES (1); END IF; END $$"),
];

pub fn bench(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("lexer");
    let (dialect, pin_on) = (Dialect::default(), PinOn::default());

    for (name, sql) in STATEMENTS {
        group.throughput(Throughput::Bytes(sql.len() as u64));
        group.bench_function(name, |timer| timer.iter(|| scan(black_box(sql.as_bytes()), dialect, &pin_on)));
    }

    let insert = format!("INSERT INTO notes VALUES {}(0, '')", "(48213, 'it''s only a note'), ".repeat(35_000));
    group.throughput(Throughput::Bytes(insert.len() as u64));
    group.bench_function("1 MB insert, streamed", |timer| {
        timer.iter(|| {
            let mut scanner = Scanner::new(dialect, &pin_on);
            black_box(insert.as_bytes()).chunks(64 * 1024).for_each(|piece| scanner.feed(piece));
            scanner.finish()
        })
    });
}
