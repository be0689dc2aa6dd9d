//! The server misbehaves as told, seen from a bare socket.

use std::collections::HashSet;
use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;

use doggedly_flaky::{Announce, Config, Limit, Outage, Outcome, Reply, Server, scenarios};

fn send(server: &Server, method: &str, path: &str, body: &str) -> io::Result<String> {
    let mut stream = TcpStream::connect(server.address())?;
    let head = format!("Host: x\r\nConnection: close\r\nContent-Length: {}", body.len());
    stream.write_all(format!("{method} {path} HTTP/1.1\r\n{head}\r\n\r\n{body}").as_bytes())?;
    let mut answer = String::new();
    stream.read_to_string(&mut answer)?;
    Ok(answer)
}

fn get(server: &Server, path: &str) -> String {
    send(server, "GET", path, "").unwrap()
}

fn status(server: &Server, path: &str) -> u16 {
    get(server, path)[9..12].parse().unwrap()
}

#[test]
fn a_script_plays_in_order_and_its_last_reply_repeats() {
    let server = Server::start();
    let cut = Reply::ok("abcdef").cut_after(2);
    server.script("/a", [Reply::hang_up(), Reply::reset(), cut, Reply::ok("hi")]);
    assert_eq!(send(&server, "POST", "/a", "sent").unwrap(), "");
    assert_eq!(send(&server, "GET", "/a", "").unwrap_err().kind(), ErrorKind::ConnectionReset);
    let cut = get(&server, "/a");
    assert!(cut.contains("content-length: 6") && cut.ends_with("\r\n\r\nab"), "{cut}");
    assert!(get(&server, "/a").ends_with("hi") && get(&server, "/a?x=1").ends_with("hi"));
    let seen = server.requests("/a");
    assert_eq!((seen.len(), &*seen[0].method, &*seen[0].text()), (5, "POST", "sent"));
}

#[test]
fn the_closed_port_refuses() {
    let server = Server::start();
    let error =
        TcpStream::connect(server.closed_url("").trim_start_matches("http://")).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
}

#[test]
fn the_same_seed_fails_the_same_requests() {
    let statuses = |seed| {
        let server = Server::with(Config {
            seed,
            fail: 0.5,
            failures: vec![500.into()],
            ..Config::default()
        });
        (0..40).map(|_| status(&server, "/")).collect::<Vec<_>>()
    };
    assert_eq!(statuses(1), statuses(1));
    assert_ne!(statuses(1), statuses(2));
}

#[test]
fn tokens_bad_jobs_limits_and_outages_turn_requests_away() {
    let server = Server::with(Config {
        token: Some("t".into()),
        bad_jobs: Some((5, 6)),
        limit: Some(Limit::window(2, 3600.0).retry_after().announce(Announce::Ietf)),
        ..Config::default()
    });
    let paths = ["/4", "/5?token=t", "/6?token=t"];
    assert_eq!(paths.map(|path| status(&server, path)), [401, 500, 200]);
    let refusal = get(&server, "/7?token=t");
    assert!(
        refusal.contains(" 429 ")
            && refusal.contains("retry-after: 3")
            && refusal.contains(";r=0;")
    );
    server.configure(Config { outages: vec![Outage::new(0.0, 3600.0)], ..Config::default() });
    assert_eq!(status(&server, "/"), 503);
    let stats = server.stats();
    assert_eq!((stats.requests, stats.ok, stats.throttled, stats.in_outage), (5, 1, 1, 1));
}

#[test]
fn control_paths_script_and_report() {
    let server = Server::start();
    send(&server, "POST", "/_flaky/script", r#"{"/a": [{"status": 418}]}"#).unwrap();
    assert_eq!(status(&server, "/a"), 418);
    assert!(get(&server, "/_flaky/log/a").contains(r#""status":418"#));
    assert!(get(&server, "/_flaky/stats").contains(r#""requests":1"#));
    assert!(send(&server, "POST", "/_flaky/config", r#"{"fial": 1}"#).unwrap().contains("fial"));
}

#[test]
fn the_judge_tells_a_hasty_driver_from_a_right_one() {
    let names: HashSet<_> = scenarios().iter().map(|scenario| &scenario.name).collect();
    assert_eq!(names.len(), scenarios().len());
    let scenario = scenarios().iter().find(|scenario| scenario.name == "post-500").unwrap();
    let server = Server::start();
    scenario.start(&server);
    let outcome = Outcome {
        status: Some(500),
        kind: Some("server".into()),
        reason: Some("unsafe".into()),
        attempts: Some(1),
    };
    send(&server, "POST", "/post-500", "amount=5").unwrap();
    scenario.check(&server, &outcome);
    send(&server, "POST", "/post-500", "").unwrap();
    assert_eq!(scenario.problems(&server, &outcome).len(), 2);
}
