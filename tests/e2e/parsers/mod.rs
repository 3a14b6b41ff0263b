//! What must hold for any bytes that a parser is given. The fuzz targets call the same checks,
//! and an input that one finds goes into `fuzz/seeds`.

mod amqp_frames;
mod amqp_tables;
mod hba;
mod pgbouncer_ini;
mod postgres_frames;
mod proxy_header;
mod scram;
mod sql;
mod startup;

use std::fs;
use std::path::Path;

macro_rules! replay {
    ($($target:ident),*) => {$(
        #[test]
        fn $target() {
            replay(stringify!($target), $target::check);
        }
    )*};
}

replay!(amqp_frames, amqp_tables, hba, pgbouncer_ini, postgres_frames, proxy_header, scram, sql, startup);

/// Tries each seed whole, cut short anywhere, and with each byte changed.
fn replay(target: &str, check: fn(&[u8])) {
    let seeds = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("fuzz/seeds").join(target)).unwrap();
    for path in seeds.map(|entry| entry.unwrap().path()) {
        println!("{}", path.display());
        let seed = fs::read(path).unwrap();
        for at in 0..seed.len() {
            check(&seed[..=at]);
            check(&[&seed[..at], &[!seed[at]], &seed[at + 1..]].concat());
        }
    }
}
