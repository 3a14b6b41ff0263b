//! Clients share server connections, and each still has a session of its own.

mod as_direct;
mod caches;
pub mod compare;
mod concurrently;
mod costs;
mod databases;
mod differential;
mod fixture;
mod large;
mod parameters;
mod pins;
mod prepared;
mod roles;
mod sequences;
mod settings;
mod tenants;
mod undone_resets;
