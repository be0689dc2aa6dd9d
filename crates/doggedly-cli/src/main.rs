//! The `doggedly` executable.

/// A batch allocates for every request on one thread and frees on another, at which the system's
/// allocator is slow.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    doggedly_cli::main(std::env::args_os()).into()
}
