//! Providers' answers: each brings exits that can be used and kept, or a fault that quotes none.
//!
//! The input is the keys of a source, a line of three hyphens, and the answer.

#![no_main]

use std::path::Path;

use doggedly_core::Tick;
use doggedly_http::proxy::{Answer, Source, parse_list};

const SENT: Tick = Tick(1_800_000_000 * 1_000_000_000);
const SOUND: &str = "203.0.113.7:80:ali:CANARY";

fn read(keys: &str, body: &str) -> Option<Answer> {
    let source = Source::parse(&format!("url = 'https://h'\n{keys}"), Path::new("")).ok()?;
    let answer = source.answer(body, SENT);
    assert!(!answer.exits.is_empty() || answer.fault.is_some());
    for exit in &answer.exits {
        assert!(exit.expires.is_none_or(|expires| expires >= SENT));
        let url = exit.proxy.url();
        assert_eq!(parse_list(&url), Ok(vec![exit.proxy.clone().into()]), "{url}");
    }
    Some(answer)
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    let (keys, body) = text.split_once("\n---\n").unwrap_or(("", text));
    read(keys, body);

    // What is paid for is kept, whatever stands beside it.
    let answer = read("", &format!("{body}\n{SOUND}")).expect("a valid source");
    assert_eq!(answer.exits.last().map(|exit| &exit.proxy), SOUND.parse().ok().as_ref());
    let answer = read("", &format!("{SOUND}{body}")).expect("a valid source");
    assert!(answer.fault.is_none_or(|fault| !fault.detail.contains("CANARY")));
});
