//! No secret reaches anything that is printed or kept.

use std::os::unix::fs::PermissionsExt;

use doggedly_flaky::{Reply, Seen, Server};
use serde_json::json;

use crate::workspace::{RESULTS, STATE, Workspace};

/// Echoes each request into a refusal, or its query into a redirect.
fn indiscreet() -> Server {
    let server = Server::start();
    server.handle(|seen: &Seen| match seen.path.rsplit('/').next() {
        Some("refused") => Some(Reply::status(400).body(format!(
            "{} {:?} {}",
            seen.query,
            seen.headers,
            seen.text()
        ))),
        Some("moved") => Some(Reply::redirect(307, format!("/refused?{}", seen.query))),
        Some("found") => Some(Reply::redirect(307, format!("/fine?{}", seen.query))),
        Some("dropped") => Some(Reply::hang_up()),
        _ => None,
    });
    server
}

/// Runs the batch and every command that shows something of it.
fn everything_shown(workspace: &Workspace, arguments: &str) -> String {
    let runs = [
        workspace.batch(&format!("{arguments} --dry-run")).exits(0),
        workspace.batch(&format!("{arguments} --log log.jsonl")).exits(1),
        workspace.run(&format!("failed show --state {STATE}")).exits(0),
        workspace.run(&format!("failed list --json --state {STATE}")).exits(0),
        workspace.run(&format!("export --format csv --state {STATE}")).exits(0),
    ];
    let printed = runs.into_iter().map(|ran| ran.stdout + &ran.stderr);
    printed.chain([RESULTS, "log.jsonl", "summary.json"].map(|name| workspace.read(name))).collect()
}

#[test]
fn variables_and_header_flags_are_neither_shown_nor_stored() {
    let (server, mut workspace) = (indiscreet(), Workspace::new());
    workspace.write("in.csv", "page\nfine\nrefused\nmoved\nfound\ndropped\n");
    workspace.set("IN_URL", "CANARY+1/a=");
    workspace.set("IN_HEADER", "CANARY2");
    workspace.set("IN_BODY", "CANARY\"3");
    let arguments = format!(
        r#"in.csv -X PUT --url '{}' -H 'X-Plain: ${{IN_HEADER}}' -H 'Authorization: Bearer CANARY4' --body '["${{IN_BODY}}"]'"#,
        server.url("/{page}?plain=${IN_URL}")
    );
    let shown = everything_shown(&workspace, &arguments);
    assert!(!shown.contains("CANARY"), "{shown}");
    for name in workspace.files(".") {
        assert!(!workspace.read(&name).contains("CANARY"), "{name}");
    }
    for seen in server.log() {
        assert_eq!((&*seen.query, &*seen.text()), ("plain=CANARY%2B1%2Fa%3D", r#"["CANARY\"3"]"#));
    }
    assert_eq!(workspace.path(STATE).metadata().unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn a_good_answer_loses_the_credentials_that_it_echoes_and_nothing_else() {
    let (server, mut workspace) = (Server::start(), Workspace::new());
    server.handle(|seen: &Seen| {
        let headers = ["authorization", "accept", "x-api-key"].map(|name| seen.header(name));
        let echo = json!({"next": seen.query, "headers": headers}).to_string().into_bytes();
        let lead: &[u8] = match &*seen.path {
            "/json" => b"",
            "/text" => b"see ",
            _ => b"\xff",
        };
        Some(Reply::status(200).body([lead, &echo].concat()))
    });
    workspace.write("in.csv", "page\njson\ntext\nbytes\n");
    for (name, value) in [
        ("T", "CANARY/one"),
        ("MY_SECRET", "CANARY-two"),
        ("REGION", "eu"),
        ("MODEL", "large-2-mini"),
    ] {
        workspace.set(name, value);
    }
    let arguments = format!(
        "in.csv --id page --url '{}' -H 'Authorization: Bearer CANARY-three' -H 'Accept: application/json' -H 'X-Api-Key: next'",
        server.url("/{page}?token=${T}&s=${MY_SECRET}&r=${REGION}&m=${MODEL}")
    );
    workspace.batch(&arguments).exits(0);
    let masked = json!({
        "next": "token=***&s=***&r=eu&m=large-2-mini",
        "headers": ["Bearer ***", "application/json", "next"],
    });
    let results = workspace.results();
    let body =
        |id: &str, field: &str| results.iter().find(|it| it["id"] == id).unwrap()[field].clone();
    assert_eq!(body("json", "json"), masked);
    assert_eq!(body("text", "text"), format!("see {masked}"));
    let bytes = 1 + masked.to_string().len();
    assert_eq!(body("bytes", "base64").as_str().unwrap().len(), bytes.div_ceil(3) * 4);
    for name in workspace.files(".") {
        assert!(!workspace.read(&name).contains("CANARY"), "{name}");
    }
    workspace.batch(&format!("{arguments} --fresh --save saved")).exits(0);
    let saved = format!("saved/{}", workspace.files("saved")[0]);
    assert!(workspace.read(&saved).contains("Bearer CANARY-three"));
}

#[test]
fn a_credential_that_is_echoed_in_base64_is_masked_too() {
    let server = Server::start();
    let echo = Reply::ok("you sent Q0FOQVJZLXRocmVl");
    let workspace = Workspace::with_urls([server.script("/echo", [echo])]);
    workspace.batch("in.txt -H 'Authorization: Bearer CANARY-three'").exits(0);
    assert_eq!(workspace.results()[0]["text"], "you sent ***");
}

#[test]
fn a_results_row_hides_the_cells_that_hold_credential_headers() {
    let (server, workspace) = (Server::start(), Workspace::new());
    let url = server.url("/a");
    workspace.write(
        "in.csv",
        format!("url;Headers;t;order\n{url};{};CANARY;7\n", json!({"X-Key": "CANARY"})),
    );
    workspace.batch("in.csv -H 'Authorization: Bearer {t}' -H 'Idempotency-Key: {order}'").exits(0);
    assert_eq!(
        workspace.results()[0]["row"],
        json!({"url": url, "Headers": "***", "t": "***", "order": "7"})
    );
    assert_eq!(server.log()[0].header("x-key"), Some("CANARY"));
}

#[test]
fn secrets_in_the_input_are_not_shown() {
    let (server, workspace) = (indiscreet(), Workspace::new());
    let urls = ["fine", "refused", "moved", "found", "dropped"].map(|page| {
        server.url(&format!("/{page}?token=CANARY1&page=2")).replace("://", "://ann:CANARY2@")
    });
    workspace.write("in.csv", format!("note,url\n,{}\n", urls.join("\n,")));
    let shown = everything_shown(&workspace, "in.csv");
    assert!(!shown.contains("CANARY") && !shown.contains("YW5uOkNBTkFSWTI"), "{shown}");
    assert!(shown.contains("page=2"));
}

#[test]
fn errors_about_input_and_flags_quote_no_secret() {
    let workspace = Workspace::new();
    workspace.write("bad.txt", "http://ann:CANARY@bad host/?token=CANARY\n");
    workspace.write("in.txt", "http://api.test/?token=CANARY\n");
    for arguments in [
        "bad.txt",
        "in.txt --url 'http://api.test/{id}'",
        "in.txt -H 'Bearer CANARY'",
        "in.txt --state mysql://ann:CANARY@db.test/jobs",
        "'http://api.test/?token=CANARY'",
        "in.txt --state 'host=127.0.0.1 port=5432 password=CANARY'",
        "in.txt --state 'Host=127.0.0.1;Password=CANARY'",
    ] {
        let ran = workspace.batch(arguments).exits(2);
        assert!(!ran.stderr.contains("CANARY"), "{}", ran.stderr);
    }
}
