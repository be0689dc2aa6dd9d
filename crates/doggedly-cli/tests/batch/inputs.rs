//! Files as people save them, templates, and input that is refused.

use doggedly_flaky::Server;
use serde_json::{Value, json};

use crate::workspace::{Workspace, json_lines};

const TEMPLATE: &str = "--url 'http://api.test/u/{id}?name={full_name}'";

/// The requests that a dry run of this file shows.
#[track_caller]
fn requests(name: &str, content: impl AsRef<[u8]>, flags: &str) -> Vec<Value> {
    let workspace = Workspace::new();
    workspace.write(name, content);
    let ran = workspace.run(&format!("batch {name} --dry-run {flags}")).exits(0);
    assert_eq!(workspace.files("."), [name]);
    json_lines(&ran.stdout)
}

#[track_caller]
fn urls(name: &str, content: impl AsRef<[u8]>, flags: &str) -> Vec<String> {
    requests(name, content, flags)
        .iter()
        .map(|request| request["url"].as_str().unwrap().to_owned())
        .collect()
}

fn utf16(text: &str) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect()
}

/// The same text in the encodings and line endings that every format must take.
fn savings(text: &str) -> [Vec<u8>; 6] {
    [
        text.into(),
        format!("\u{feff}{text}").into(),
        utf16(&text.replace('\n', "\r\n")),
        text.replace('\n', "\r").into(),
        text.replace('\n', " \n\n").into(),
        text.trim_end().into(),
    ]
}

#[test]
fn a_list_reads_the_same_however_it_was_saved() {
    let expected = ["http://api.test/a?x=1,2", "http://api.test/caf%C3%A9"];
    for saved in savings("http://api.test/a?x=1,2\nhttp://api.test/café\n") {
        assert_eq!(urls("in.txt", saved, ""), expected);
    }
    for (name, text) in [
        (
            "in.txt",
            "Pages to fetch\n# two of them\n  http://api.test/a?x=1,2\nHTTP://API.test/café",
        ),
        ("in.csv", "URL\n\"http://api.test/a?x=1,2\",,\n,,\nhttp://api.test/café,,\n"),
        ("in.csv", "Export\nnote;Url\nx;http://api.test/a?x=1,2\ny;http://api.test/café\n"),
    ] {
        assert_eq!(urls(name, text, ""), expected, "{text}");
    }
}

#[test]
fn rows_read_the_same_however_they_were_saved() {
    let expected = ["http://api.test/u/007?name=Zo%C3%AB", "http://api.test/u/8?name=Li%2C%20Bo"];
    let csv = "id,full_name\n007,Zoë\n8,\"Li, Bo\"\n";
    let jsonl =
        "{\"id\": \"007\", \"full_name\": \"Zo\\u00eb\"}\n{\"full_name\": \"Li, Bo\", \"ID\": 8}\n";
    for saved in savings(csv).into_iter().chain(savings(jsonl)) {
        assert_eq!(urls("in", saved, TEMPLATE), expected);
    }
    for text in [
        "\"id\", \"full_name\"\n007, \"Zoë\" \n8,\t\"Li, Bo\"\n",
        "\"Best\" customers\n,id,full_name\n0,007,Zoë\n1,8,\"Li, Bo\"\n",
        "sep=;\nid;full_name\n007;Zoë\n;\n8;Li, Bo\n",
        "Full Name\tID\t\nZoë\t007\t\nLi, Bo\t8\t\n",
        "Customers, by id\nid\n\n id , full-name ,city\n007 , Zoë \n8,\"Li, Bo\",Graz\n",
        "id,full_name\n007,Zoë\n\u{feff}id,full_name\n8,\"Li, Bo\"\n",
    ] {
        assert_eq!(urls("in.csv", text, TEMPLATE), expected, "{text}");
    }
    assert_eq!(urls("in", format!("Customers\n// exported\n{jsonl}"), TEMPLATE), expected);
    let gbk = b"id,full_name\n1,\xc0\xee\n";
    assert_eq!(
        urls("in.csv", gbk, &format!("{TEMPLATE} --encoding gbk")),
        ["http://api.test/u/1?name=%E6%9D%8E"]
    );
}

#[test]
fn a_row_of_data_is_never_taken_for_the_header() {
    for text in [",name\n0,ann\n1,bob\n", "sep=;\n;\n;name\n0;ann\n1;bob\n"] {
        let sent = requests("in.csv", text, "--url http://api.test/ --body '{row}'");
        let bodies: Vec<_> = sent.iter().map(|request| &request["body"]).collect();
        assert_eq!(bodies, [r#"{"name":"ann"}"#, r#"{"name":"bob"}"#]);
    }
    let words = "--url 'http://api.test/{word}'";
    assert_eq!(urls("in.csv", ",word\n0,apple\n1,pear\n2,Word\n3,zoo\n", words).len(), 4);
    assert_eq!(urls("in.csv", "Word,list,\nn,word,x\n1,a,2\n", words), ["http://api.test/a"]);
    assert_eq!(urls("in.csv", ",url\n0,http://api.test/a\n", ""), ["http://api.test/a"]);
    let workspace = Workspace::new();
    workspace.write("in.csv", "Word,\n\nword,n\napple,1\n");
    let ran = workspace.run(&format!("batch in.csv --dry-run {words}")).exits(0);
    ran.says("line 3 is taken for the header").says("1 job checked");
}

#[test]
fn braces_with_spaces_are_sent_as_they_are() {
    let flags = r#"--url http://api.test/ --body '{"query":"{user(id:{id}){ name }}"}'"#;
    assert_eq!(
        requests("in.csv", "id,name\n1,a\n", flags)[0]["body"],
        r#"{"query":"{user(id:1){ name }}"}"#
    );
}

#[test]
fn a_value_stays_a_value_wherever_it_lands() {
    let (server, workspace) = (Server::start(), Workspace::new());
    let text = r#"a/b?c=d&e#"f" \ {id} ${HOME} <é>+%20"#;
    workspace.write_lines("in.jsonl", [json!({"text": text, "list": [1, null]})]);
    let encoded =
        "a%2Fb%3Fc%3Dd%26e%23%22f%22%20%5C%20%7Bid%7D%20%24%7BHOME%7D%20%3C%C3%A9%3E%2B%2520";
    let send = |body: &str| {
        server.clear();
        let url = server.url("/{text}?q={text}");
        workspace
            .batch(&format!("in.jsonl --fresh --url '{url}' -H 'X-Text: {{text}}' --body '{body}'"))
            .exits(0);
        server.log().remove(0)
    };
    let seen = send(r#"{"in": "\"{text}", "whole": {text}, "list": {list}}"#);
    assert_eq!(seen.target(), format!("/{encoded}?q={encoded}"));
    assert_eq!(seen.header("x-text"), Some(text));
    let body: Value = serde_json::from_slice(&seen.body).unwrap();
    assert_eq!(body, json!({"in": format!("\"{text}"), "whole": text, "list": [1, null]}));
    assert_eq!(workspace.results()[0]["row"], json!({"text": text, "list": [1, null]}));
    assert_eq!(send("a={text}&b=1").text(), format!("a={encoded}&b=1"));
    assert!(send("<a>{text}</a>").text().contains("&lt;é&gt;"));
    assert_eq!(serde_json::from_slice::<Value>(&send("{row}").body).unwrap()["text"], text);
}

#[test]
fn cells_outside_json_strings_are_numbers_booleans_or_null() {
    let flags = r#"--url http://api.test/ --body '[{a}, {b}, {c}, "{a}"]'"#;
    assert_eq!(
        requests("in.csv", "a,b,c\n1.50,TRUE,\n", flags)[0]["body"],
        r#"[1.50, true, null, "1.50"]"#
    );
}

#[test]
fn bad_input_is_refused_with_its_place_before_anything_is_sent_or_written() {
    let server = Server::start();
    let good = server.url("/ok");
    let rows = format!("--url '{good}/{{id}}'");
    let json = |extra: &str| format!("{{\"url\": \"{good}\"{extra}}}\n");
    let whole = format!("--url {good} --body '{{row}}'");
    let with = |flags: &str| format!("{rows} {flags}");
    let cases: Vec<(Vec<u8>, String, &str)> = vec![
        ("id\tt\n1\t\"Weird\" Al\n".into(), rows.clone(), "line 2: a cell starts with a quote"),
        (
            "id\tt\n1\ta\n2\t\"Open\n3\tb\n4\t12\" vinyl\n".into(),
            rows.clone(),
            "line 3: a cell starts",
        ),
        ("prompt\nhello\nhi, there\nbye, now\n".into(), whole.clone(), "line 3: 2 cells"),
        ("Export,\nname,age\nann,3\n".into(), whole, "remove any title"),
        (format!("url\n{good}\t2\n").into(), String::new(), "put quotes around a URL"),
        ("id,Full Name\n1,a\n".into(), with(r#"--body '["{Full Name}"]'"#), "write {full_name}"),
        ("id,e-mail\n1,a\n".into(), with("-H 'X-M: {e-mail}'"), "write {e_mail}"),
        ("id\n1\n".into(), with("--body 'n={{id}}'"), "{{id}} would send the value in braces"),
        ("id\n1\n".into(), with("--body 'n={{ id }}'"), "write {id}"),
        ("id\n1\n".into(), with(r#"--body '["{user{name}}"]'"#), "`{ name }`"),
        (format!("{good}\n\nexample.com/a\n").into(), String::new(), "in: line 3: not a URL"),
        (format!("example.com/a\n{good}\n").into(), String::new(), "line 1: not a URL"),
        (format!("{good}\r\nftp://example.com/\r\n").into(), String::new(), "line 2: not a URL"),
        (format!("{good} {good}\n").into(), String::new(), "one URL on each line"),
        (format!("{good}\nhttp://a b/\n").into(), String::new(), "line 2: not a valid URL"),
        ("\n\n".into(), String::new(), "no jobs"),
        (format!("[\n{}]", json("")).into(), String::new(), "JSON array"),
        ((json("") + "{\"url\": \n").into(), String::new(), "line 2: not valid JSON"),
        (json(", \"data\": 1").into(), String::new(), "`data` is not one of"),
        (json(", \"json\": 1, \"body\": \"\"").into(), String::new(), "both"),
        (json(", \"method\": \"GE T\"").into(), String::new(), "not an HTTP method"),
        (json(", \"headers\": {\"A\": \"x\\r\\nB: y\"}").into(), String::new(), "line break"),
        (
            json(", \"id\": 1").repeat(2).into(),
            String::new(),
            "line 2: the id \"1\" is already used on line 1",
        ),
        ("ident,name\n1,a\n".into(), rows.clone(), "no column `id`, only: ident, name"),
        ("id,id\n1,2\n".into(), rows.clone(), "two columns"),
        ("id,name\r\n1,a\r\n\r\n2,b,c\r\n".into(), rows.clone(), "line 4: 3 cells"),
        ("id,name\n1,\"a\nb\"\n\n\nTotal 2\n".into(), rows.clone(), "line 6: only 1"),
        ("id,name\n1,a\n2,\"b\n3,c\n".into(), rows.clone(), "line 3: a quote is never closed"),
        ("id,name\n1,a\n,b\n".into(), rows.clone(), "line 3: `id` is empty"),
        ("id,sum\n1,5\nTotal,5\n\n".into(), rows.clone(), "line 3: the last row looks like totals"),
        ("id\n..\n".into(), rows.clone(), "line 2: `id` is empty or only dots"),
        (b"id,name\n1,caf\xe9\n".into(), rows.clone(), "line 2: not UTF-8"),
        (b"i\0d\0\n\0".into(), rows.clone(), "--encoding utf-16le"),
        (b"PK\x03\x04".into(), rows.clone(), "save the sheet as CSV"),
        ("id\n1,5\n".into(), rows.clone(), "line 2: 2 cells"),
        ("id\nx\n".into(), format!("{rows} --body '{{\"n\": {{id}}}}'"), "in quotes"),
        ("id\n1\n".into(), format!("{rows} --body '{{\"n\": {{id}}'"), "--body: not valid JSON"),
        ("id\nevil.test/\n".into(), "--url 'http://{id}.api.test/'".into(), "no host name"),
        ("id\n1\n".into(), format!("--url '{good}/{{user id}}'"), "no placeholder"),
        ("id\n1\n".into(), format!("--url {good}"), "same request"),
        ("id\n1\n".into(), format!("{rows} -H 'Key: ${{NOT_SET}}'"), "NOT_SET is not set"),
        ("id\n1\n".into(), format!("{rows} -H 'no colon'"), "-H: a header is written"),
        ("id\n1\n".into(), format!("{rows} -o in"), "both the input and the results"),
    ];
    for (content, flags, message) in cases {
        let workspace = Workspace::new();
        workspace.write("in", content);
        workspace.run(&format!("batch in {flags}")).exits(2).says(message);
        assert_eq!(workspace.files("."), ["in"], "{message}");
    }
    assert_eq!(server.stats().requests, 0);
}
