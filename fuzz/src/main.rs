//! What must hold of each parser, whatever it is given.
//!
//! `scripts/fuzz` builds this with libFuzzer. An ordinary build lists the targets, or runs one on
//! files, such as an input that the fuzzer has saved: `doggedly-fuzz TARGET FILE...`.

#![cfg_attr(fuzzing, no_main)]
#![allow(dead_code, reason = "of the files that it borrows, only the parsing is used")]

mod inputs;
mod proxies;
mod requests;
mod responses;
mod secrets;
mod settings;
mod stored;

// Parsers that only a socket or the program would lead to are compiled here from their own files.
#[path = "../../crates/doggedly-http/src/batch/charset.rs"]
mod charset;
#[path = "../../crates/doggedly-cli/src/each/template.rs"]
mod command;
#[path = "../../crates/doggedly-cli/src/common/config.rs"]
mod config;
#[path = "../../crates/doggedly-gateway/src/dot_segments.rs"]
mod dot_segments;
#[path = "../../crates/doggedly-gateway/src/grpc_timeout.rs"]
mod grpc_timeout;
#[path = "../../crates/doggedly-http/src/input/json_parts.rs"]
mod json_parts;
#[path = "../../crates/doggedly-http/src/input/json_scan.rs"]
mod json_scan;
#[path = "../../crates/doggedly-http/src/batch/link.rs"]
mod link;
#[path = "../../crates/doggedly-queue/src/store/postgres/params.rs"]
mod params;
#[path = "../../crates/doggedly-http/src/input/pointer.rs"]
mod pointer;
#[path = "../../crates/doggedly-http/src/transfer/range.rs"]
mod range;

use doggedly_http::input::unquoted;

#[derive(Clone, Copy)]
enum Target {
    Bytes(fn(&[u8])),
    /// Bytes that are no UTF-8 reach it as U+FFFD, so that no run is wasted.
    Text(fn(&str)),
}

/// Each has a folder of its name in `seeds`.
const TARGETS: &[(&str, Target)] = &[
    ("charset", Target::Bytes(responses::charset)),
    ("command", Target::Text(settings::command)),
    ("config", Target::Text(settings::config)),
    ("content_range", Target::Bytes(responses::content_range)),
    ("error_body", Target::Bytes(responses::error_body)),
    ("file_name", Target::Text(requests::file_name)),
    ("flags", Target::Text(settings::flags)),
    ("gateway", Target::Text(requests::gateway)),
    ("graphql", Target::Text(requests::graphql)),
    ("headers", Target::Bytes(responses::headers)),
    ("input", Target::Bytes(inputs::input)),
    ("json", Target::Text(inputs::json)),
    ("json_scan", Target::Text(inputs::json_scan)),
    ("link", Target::Text(responses::link)),
    ("masks", Target::Text(secrets::masks)),
    ("one_line", Target::Text(responses::one_line)),
    ("policy", Target::Text(settings::policy)),
    ("postgres_url", Target::Text(secrets::postgres_url)),
    ("provider_answer", Target::Text(proxies::provider_answer)),
    ("proxy_list", Target::Text(proxies::list)),
    ("proxy_source", Target::Text(proxies::source)),
    ("quantities", Target::Text(settings::quantities)),
    ("redaction", Target::Text(secrets::redaction)),
    ("sql", Target::Text(requests::sql)),
    ("stored", Target::Bytes(stored::stored)),
    ("table", Target::Text(inputs::table)),
    ("template", Target::Text(inputs::template)),
    ("url", Target::Text(inputs::url)),
];

impl Target {
    fn named(name: &str) -> Self {
        let found = TARGETS.iter().find(|(known, _)| *known == name);
        found.unwrap_or_else(|| panic!("there is no target {name}")).1
    }

    fn run(self, data: &[u8]) {
        match self {
            Self::Bytes(check) => check(data),
            Self::Text(check) => check(&String::from_utf8_lossy(data)),
        }
    }
}

/// The first parts of an input that stands for several values. Those that it lacks are empty.
fn parts<const N: usize>(text: &str) -> [&str; N] {
    let mut parts = text.splitn(N, '|');
    [(); N].map(|()| parts.next().unwrap_or_default())
}

#[cfg(fuzzing)]
static CHOSEN: std::sync::LazyLock<Target> = std::sync::LazyLock::new(|| {
    Target::named(&std::env::var("FUZZ_TARGET").expect("FUZZ_TARGET names the target"))
});

#[cfg(fuzzing)]
libfuzzer_sys::fuzz_target!(|data: &[u8]| CHOSEN.run(data));

#[cfg(not(fuzzing))]
fn main() -> std::io::Result<()> {
    let mut arguments = std::env::args().skip(1);
    let Some(target) = arguments.next().map(|name| Target::named(&name)) else {
        TARGETS.iter().for_each(|(name, _)| println!("{name}"));
        return Ok(());
    };
    arguments.try_for_each(|path| std::fs::read(path).map(|data| target.run(&data)))
}

#[test]
fn every_target_holds_on_its_seeds() {
    for (name, target) in TARGETS {
        let folder = format!("{}/seeds/{name}", env!("CARGO_MANIFEST_DIR"));
        for seed in std::fs::read_dir(folder).unwrap() {
            let path = seed.unwrap().path();
            println!("{}", path.display());
            target.run(&std::fs::read(path).unwrap());
        }
    }
}
