//! Runs a seeded test: a quick set of seeds, or those that `SEEDS` names, as in `SEEDS=0..100000`.

use std::panic::{AssertUnwindSafe, catch_unwind};

pub fn each(quick: u64, test: impl Fn(u64)) {
    let named = std::env::var("SEEDS").ok().map(|seeds| {
        let (first, end) = seeds.split_once("..").expect("SEEDS is a range, as in 0..100000");
        first.parse().unwrap()..end.parse().unwrap()
    });
    let fails = |seed: &u64| catch_unwind(AssertUnwindSafe(|| test(*seed))).is_err();
    // A long run goes on after a failure, since the next may have another cause.
    let most = if named.is_some() { 10 } else { 1 };
    let failed: Vec<_> = named.unwrap_or(0..quick).filter(fails).take(most).collect();
    if let [first, ..] = failed[..] {
        panic!("seeds {failed:?} failed; repeat the first with SEEDS={first}..{}", first + 1);
    }
}
