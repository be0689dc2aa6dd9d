//! Collecting sites: cookies, files' names, and settings for single hosts.

use doggedly_flaky::{Config, Reply, Server};

use crate::pages::on_both_stores;
use crate::workspace::{RESULTS, STATE, Workspace};

#[test]
fn cookies_stay_with_their_host() {
    let server = Server::start();
    let by_name = |path| format!("http://localhost:{}{path}", server.address().port());
    let login = Reply::ok("sessionid=from-the-file").header("Set-Cookie", "seen=1");
    server.script("/a", [login]);
    server.script("/b", [Reply::redirect(302, by_name("/c"))]);
    let workspace = Workspace::with_urls([server.url("/a")]);
    let cookies = [
        "# Netscape HTTP Cookie File",
        "#HttpOnly_127.0.0.1\tFALSE\t/\tFALSE\t0\tsessionid\tfrom-the-file",
        "127.0.0.1\tFALSE\t/\tFALSE\t1\texpired\tyes",
        ".example.com\tTRUE\t/\tFALSE\t0\tforeign\tyes",
    ];
    workspace.write_lines("cookies.txt", cookies);
    workspace.batch("in.txt -b in.txt").exits(2).says("line 1");
    let next = r#"--next 'select(.url | endswith("/a")) | "/b"'"#;
    workspace.batch(&format!("in.txt -b cookies.txt {next}")).exits(0);
    let sent = |path| {
        let header = server.requests(path)[0].header("cookie").unwrap_or_default().to_owned();
        let mut pairs: Vec<_> = header.split("; ").collect();
        pairs.sort_unstable();
        pairs.join(" ")
    };
    let expected = ["sessionid=from-the-file", "seen=1 sessionid=from-the-file", ""];
    assert_eq!(["/a", "/b", "/c"].map(sent), expected);
    assert!([STATE, RESULTS].iter().all(|file| !workspace.read(file).contains("from-the-file")));
}

#[test]
fn files_keep_their_paths_stay_inside_and_replace_none() {
    let server = Server::start();
    server.handle(|seen| Some(Reply::ok(seen.target()).header("Content-Type", "text/html")));
    let paths = ["/docs", "/docs/", "/docs/a%20b.html?v=1", "/docs/a%20b.html?v=2", "/..%2F..%2Fx"];
    let workspace = Workspace::with_urls(paths.map(|path| server.url(path)));
    workspace.batch("in.txt --save out --save-as '../{name}'").exits(2).says("inside");
    workspace.batch("in.txt --save out --save-as '{sku}'").exits(2).says("sku");
    for _ in 0..2 {
        workspace.batch("in.txt --fresh --save out --save-as '{host}/{path}'").exits(0);
        for result in workspace.results() {
            let body = workspace.read(result["file"].as_str().unwrap());
            assert_eq!(result["url"], server.url(&body));
        }
        assert_eq!(workspace.files("out/127.0.0.1"), ["_..", "docs", "docs.html"]);
        let docs = workspace.files("out/127.0.0.1/docs");
        assert_eq!((docs.len(), &*docs[1], &*docs[2]), (3, "a b.html", "index.html"));
    }
}

#[test]
fn a_host_has_its_own_limits_headers_and_rules() {
    on_both_stores(|mut workspace, state| {
        let start = || Server::with(Config { latency: 0.05, ..Config::default() });
        let (narrow, paced) = (start(), start());
        let urls =
            |server: &Server| [0, 1, 2, 3, 4, 5].map(|job| server.url(&format!("/job/{job}")));
        workspace.write_lines("in.txt", [urls(&narrow), urls(&paced)].concat());
        workspace.set("KEY", "only-for-narrow");
        let config = format!(
            r#"headers = {{ X-Team = "all" }}
               [host."{}"]
               concurrency = 1
               headers = {{ X-Team = "narrow", X-Api-Key = "${{KEY}}" }}
               [host."{}"]
               rate = "2/s"
               fail_if = [["bad_request", '.url | endswith("/5")']]"#,
            narrow.address(),
            paced.address()
        );
        workspace.write("site.toml", config);
        let started = std::time::Instant::now();
        workspace.batch(&format!("in.txt --config site.toml {state}")).exits(1).says("11 of 12");
        assert!(started.elapsed().as_secs_f64() >= 2.0);
        assert_eq!(narrow.stats().most_in_flight, 1);
        let expected = [(&narrow, "narrow", Some("only-for-narrow")), (&paced, "all", None)];
        for (server, team, key) in expected {
            for seen in server.log() {
                assert_eq!((seen.header("x-team"), seen.header("x-api-key")), (Some(team), key));
            }
        }
    });
}

#[test]
fn a_job_that_is_redone_for_what_its_file_holds_replaces_that_and_no_other() {
    let server = Server::start();
    let changing = |path, first| server.script(path, [Reply::ok(first), Reply::ok("real")]);
    let workspace = Workspace::with_urls([
        changing("/own.html", "captcha"),
        server.script("/a/taken.html", [Reply::ok("[1]")]),
        changing("/b/taken.html", "captcha"),
        server.script("/a/twin.html", [Reply::ok("same")]),
        changing("/b/twin.html", "same"),
    ]);
    let batch = "in.txt -c 1 --save out --save-as '{name}'";
    workspace.batch(batch).exits(0);
    let test = r#".text == "captcha" or (.url | endswith("b/twin.html"))"#;
    workspace.run(&format!("redo --state {STATE} --if '{test}'")).exits(0).says("3 jobs");
    workspace.batch(batch).exits(0);
    let names = ["own", "taken", "twin"];
    assert_eq!(names.map(|it| workspace.read(&format!("out/{it}.html"))), ["real", "[1]", "same"]);
    assert_eq!(workspace.files("out").len(), 5);

    let export = format!("export {RESULTS} --select '.json // .text'");
    let bodies = workspace.run(&export).exits(0).stdout.replace(['"', '\n'], "");
    assert_eq!(bodies, "real[1]realsamereal");
    std::fs::remove_file(workspace.path("out/own.html")).unwrap();
    workspace.run(&export).exits(1).says("cannot read its body");
}
