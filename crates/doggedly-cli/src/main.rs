//! The `doggedly` executable.

fn main() -> std::process::ExitCode {
    doggedly_cli::main(std::env::args_os()).into()
}
