//! Runs a seeded test: a quick set of seeds, or those that `SEEDS` names, as in `SEEDS=0..100000`.

use std::panic::{AssertUnwindSafe, catch_unwind};

pub fn each(quick: u64, test: impl Fn(u64)) {
    let named = std::env::var("SEEDS").ok().map(|seeds| {
        let (first, end) = seeds.split_once("..").expect("SEEDS is a range, as in 0..100000");
        first.parse().unwrap()..end.parse().unwrap()
    });
    for seed in named.unwrap_or(0..quick) {
        let outcome = catch_unwind(AssertUnwindSafe(|| test(seed)));
        assert!(outcome.is_ok(), "repeat this with SEEDS={seed}..{}", seed + 1);
    }
}
