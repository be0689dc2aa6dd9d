//! Templates: any may be given, and a row's text stays text in those that are accepted.

#![no_main]

use std::path::Path;

use doggedly_http::client::Variables;
use doggedly_http::input::{Flags, Plan, Reader, Request, Row};
use serde_json::{Value, json};

/// The request that `batch` would send for a row whose column `a` holds `cell`.
fn request(url: &str, body: &str, cell: &str) -> Option<Request> {
    let flags = Flags { url: Some(url.into()), body: Some(body.into()), ..Flags::default() };
    let plan = Plan::new(&flags, &mut Variables::default()).ok()?;
    let line = json!({ "a": cell }).to_string();
    let mut reader = Reader::new(line.as_bytes(), Path::new("rows.jsonl"), None, &plan).ok()?;
    let (_, stored) = reader.next_job().ok()??;
    plan.check(&Row::parse(stored).ok()?).ok().map(|(request, _)| request)
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    let mut parts = text.splitn(3, '|');
    let [cell, url, body] = [(); 3].map(|()| parts.next().unwrap_or_default());
    request(&format!("http://h{url}"), body, cell);

    if let Some(sent) = request("http://h/x/{a}/y?q={a}&z=1", r#"{"v":"<{a}>"}"#, cell) {
        assert_eq!(sent.url.path_segments().unwrap().count(), 3);
        let query = Vec::from_iter(sent.url.query_pairs().map(|(_, value)| value));
        assert!(query.len() == 2 && query[0].trim() == cell.trim(), "{query:?}");
        let body: Value = serde_json::from_slice(&sent.body.unwrap()).expect("the body is JSON");
        assert_eq!(body, json!({ "v": format!("<{}>", query[0]) }));
    }
});
