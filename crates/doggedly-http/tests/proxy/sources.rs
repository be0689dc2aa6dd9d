//! Source files.

use std::fs;
use std::path::Path;
use std::time::Duration;

use doggedly_core::{Attempts, Jitter, Kind, Tick, Work};
use doggedly_http::proxy::Source;

const URL: &str = "url = \"https://provider.example/get?key=CANARY&num={count}\"\n";

#[test]
fn extraction_has_defaults_of_its_own() {
    let source = Source::parse(URL, Path::new("source.toml")).unwrap();
    let policy = source.settings.build().unwrap();
    assert_eq!(policy.attempts_for(Kind::Server), Attempts::Limited(4));
    assert_eq!(source.settings.schedule.jitter, Some(Jitter::OnTop(Duration::from_millis(500))));
    let times = [
        policy.deadline().unwrap(),
        policy.connect_timeout(),
        policy.read_timeout(Work::request("POST")),
    ];
    assert_eq!(times.map(|time| time.as_secs()), [60, 5, 15]);
    assert_eq!(source.limits.max_extracted, 1000);
}

#[test]
fn a_bad_source_is_refused_with_its_line_and_without_its_secrets() {
    for (line, named) in [
        ("per_requests = 5", "per_requests"),
        ("per_request = 0", "from 1 up"),
        ("headers = \"Authorization: CANARY\"", "table"),
        ("headers = { A = \"CANARY\\n1\" }", "headers"),
        ("login = \"CANARY\"", "user:password"),
        ("login = \"ali:CANARY", "string"),
        ("login = \"ali:${DOGGEDLY_NOT_SET}\"", "DOGGEDLY_NOT_SET"),
        ("password = \"CANARY\"", "login"),
        ("body = \"CANARY={num}\"", "{count}"),
        ("items = \"data\"", "pointer"),
        ("layout = \"ip\"", "host:port"),
        ("code = \"/code\"", "codes"),
        ("codes = { 1 = \"broke\" }\ncode = \"/code\"", "quota"),
        ("timezone = \"Mars\"", "+08:00"),
        ("rate = \"fast\"", "rate"),
        ("lifetime = 0", "above zero"),
        ("[policy]\nmax_retries = 3", "attempts"),
    ] {
        let error = Source::parse(&format!("{URL}\n{line}\n"), Path::new("source.toml"))
            .unwrap_err()
            .to_string();
        assert!(
            error.starts_with("source.toml, line 3: ") && error.contains(named),
            "{line}: {error}"
        );
        assert!(!error.contains("CANARY"), "{error}");
    }
    for text in [
        "url = \"provider.example/?key=CANARY\"",
        "url = \"http://a:6553{count}/CANARY\"",
        "per_request = 5",
    ] {
        let error = Source::parse(text, Path::new("source.toml")).unwrap_err().to_string();
        assert!(error.contains("url") && !error.contains("CANARY"), "{error}");
    }
}

/// Each example starts with answers, indented in its comments: first a good one, then any errors.
#[test]
fn the_example_sources_read_the_answers_that_they_show() {
    let examples =
        fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples/proxies")).unwrap();
    let mut read = 0;
    for path in examples.map(|entry| entry.unwrap().path()) {
        let text = fs::read_to_string(&path).unwrap();
        let source = Source::parse(
            &text
                .replace("${", "")
                .replace("_KEY}", "")
                .replace("_USER}", "")
                .replace("_PASSWORD}", ""),
            &path,
        )
        .unwrap();
        let shown = |block: &str| {
            block
                .lines()
                .filter_map(|line| line.strip_prefix("#   "))
                .collect::<Vec<_>>()
                .join("\n")
        };
        let answers = text.split("#\n").map(shown).filter(|answer| !answer.is_empty());
        let mut answers = answers.map(|answer| source.answer(&answer, Tick::ZERO));
        let good = answers.next().unwrap();
        assert_eq!(good.fault, None, "{path:?}");
        assert!(
            good.exits[0].proxy.url().contains("203.0.113.7:") && good.exits[0].expires.is_some(),
            "{path:?}"
        );
        assert!(answers.all(|error| error.fault.unwrap().kind == Kind::Quota), "{path:?}");
        read += 1;
    }
    assert_eq!(read, 4);
}
