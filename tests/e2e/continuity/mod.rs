//! Lost commits that are looked up, and lost transactions that are replayed.

mod generated;
