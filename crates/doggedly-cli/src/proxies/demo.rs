//! `doggedly demo proxies`: the real commands, against a mock provider and local proxies.

use std::ffi::OsString;
use std::fs;
use std::path::Path;

use doggedly_flaky::proxies::{Mode, Offer, Provider};
use doggedly_flaky::{Config, Server};

use crate::common::exit;

const JOBS: usize = 600;

pub fn demo() -> anyhow::Result<u8> {
    let folder = tempfile::tempdir()?;
    let folder = folder.path();
    let mut modes = vec![Mode::Working; 10];
    (modes[2], modes[5], modes[8]) = (Mode::Dead, Mode::Hanging, Mode::Dead);
    let provider = Provider::start(Offer { fails_every: Some(4), modes, ..Offer::default() });
    let source = |key, keys| fs::write(folder.join("provider.toml"), provider.source(key) + keys);
    let extract = "proxies extract --source provider.toml --count 40 -o proxies.txt";

    eprintln!("1. The key is wrong, and the provider says so inside a 200.");
    source("a-mistyped-key", "per_request = 5")?;
    let halted = run(folder, extract) == exit::HALTED;
    eprintln!("Requests that the provider saw: {}.\n", provider.server.stats().requests);

    eprintln!("2. The key is right, but every fourth answer is a 503.");
    source(Provider::KEY, "per_request = 5")?;
    let extracted = run(folder, extract) == exit::DONE;
    eprintln!("Proxies that the provider charged for: {}.\n", provider.sold().len());

    eprintln!("3. {JOBS} requests through those proxies, of which 3 in 10 are dead or hang.");
    let target = Server::with(Config { latency: 0.2, ..Config::default() });
    let urls: String = (0..JOBS).map(|job| target.url(&format!("/items/{job}\n"))).collect();
    fs::write(folder.join("urls.txt"), urls)?;
    let finished =
        run(folder, "batch urls.txt --proxies proxies.txt --connect-timeout 1s") == exit::DONE;
    let seen = target.log();
    let direct = seen.iter().filter(|request| request.header("via").is_none()).count();
    eprintln!("Requests that the target saw: {}, of which {direct} came direct.", seen.len());

    Ok(if halted && extracted && finished { exit::DONE } else { exit::FAILED })
}

/// Shows a command, and runs it on the files in `folder`.
fn run(folder: &Path, command: &str) -> u8 {
    eprintln!("$ doggedly {command}");
    let argument = |word: &str| {
        if word.contains('.') { folder.join(word).into() } else { OsString::from(word) }
    };
    crate::main(["doggedly"].into_iter().chain(command.split(' ')).map(argument))
}
