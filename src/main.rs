//! The `riprap` command.

fn main() -> std::process::ExitCode {
    riprap::cli::main()
}
