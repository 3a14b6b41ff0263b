//! The Postgres frame scanner, on what each side sends.

use std::hint::black_box;

use criterion::{Criterion, Throughput};
use riprap::net::Buffer;
use riprap::postgres::wire::frontend::{self, Message};
use riprap::postgres::wire::{frames, write};

const ROWS: usize = 1000;

pub fn bench(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("frames");

    group.throughput(Throughput::Elements(ROWS as u64));
    for width in [10, 1000] {
        let mut rows = Buffer::default();
        for _ in 0..ROWS {
            write(&mut rows, b'D', &[&[0, 1], &(width as u32).to_be_bytes(), &vec![b'x'; width]]);
        }
        assert_eq!(frames(&rows).count(), ROWS);
        group.bench_function(format!("rows of {width} bytes"), |timer| timer.iter(|| frames(black_box(&rows)).count()));
    }

    let mut request = Buffer::default();
    frontend::parse(&mut request, b"", b"SELECT abalance FROM pgbench_accounts WHERE aid = $1", frontend::NO_TYPES);
    frontend::bind(&mut request, b"", b"", &frontend::one_parameter(b"48213"), 0);
    frontend::execute(&mut request, b"");
    request.push(frontend::SYNC);
    assert_eq!(messages(&request), 4);
    group.throughput(Throughput::Elements(4));
    group.bench_function("extended request", |timer| timer.iter(|| messages(black_box(&request))));
}

fn messages(mut bytes: &[u8]) -> usize {
    let mut count = 0;
    while let Some((message, frame)) = Message::first(bytes).expect("the request is well formed") {
        black_box(message);
        bytes = &bytes[frame.raw.len()..];
        count += 1;
    }
    count
}
