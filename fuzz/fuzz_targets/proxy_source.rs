//! Source files: a refusal names a line of the file and none of its secrets, and a source that is
//! accepted can be used.

#![no_main]

use std::path::Path;

use doggedly_core::Tick;
use doggedly_http::proxy::Source;

/// The keys whose values may hold a secret, each up to that secret's end.
const SECRETS: [&str; 4] = [
    "url = \"https://h/?key=CANARY",
    "url = 'https://h'\nlogin = \"ali:CANARY",
    "url = 'https://h'\nbody = \"key=CANARY",
    "url = 'https://h'\nheaders = { Key = \"CANARY",
];

fn check(text: &str) {
    match Source::parse(text, Path::new("source.toml")) {
        Ok(source) => {
            source.settings.build().expect("the policy was checked");
            assert!(
                source.limits.counted || source.limits.per_request <= source.limits.max_extracted
            );
            source.answer("203.0.113.7:80", Tick::ZERO);
            assert!(!format!("{source:?}").contains("CANARY"));
        }
        Err(error) => {
            assert!(error.line.is_none_or(|line| line <= text.split('\n').count()));
            assert!(!error.to_string().contains("CANARY"), "{error}");
        }
    }
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    if !text.contains("CANARY") {
        check(text);
        check(&format!("{}{text}", SECRETS[text.len() % SECRETS.len()]));
    }
});
