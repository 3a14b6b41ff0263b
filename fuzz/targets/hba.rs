#![no_main]

#[path = "../../tests/e2e/parsers/hba.rs"]
mod parser;

libfuzzer_sys::fuzz_target!(|input: &[u8]| parser::check(input));
