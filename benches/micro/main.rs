//! The code that every message passes through, without sockets: `cargo bench --features microbench`.

mod amqp;
mod frames;
mod lexer;

criterion::criterion_group!(all, frames::bench, lexer::bench, amqp::bench);
criterion::criterion_main!(all);
