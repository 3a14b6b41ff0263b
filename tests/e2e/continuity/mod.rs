//! Lost commits that are looked up, and lost transactions that are replayed.

mod as_direct;
mod fixture;
mod generated;
mod refusals;
mod replay;
mod script;
mod soak;
