//! A small SQL lexer. It only suspects what a statement does to the session; the server decides.

mod facts;
mod flow;

pub use facts::*;
pub use flow::{Flow, Path};
