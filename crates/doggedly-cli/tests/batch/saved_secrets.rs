//! Credentials that a server echoes into a file of `--save`.

use std::os::unix::fs::PermissionsExt;

use doggedly_flaky::{Reply, Server};

use crate::workspace::Workspace;

const KEY: &str = "k3y/CANARY7x1k9";

#[derive(Debug, PartialEq)]
enum Saved {
    Open,
    Masked,
    Private,
}

/// Saves a file from these replies, asserts its content, and says how it is protected.
#[track_caller]
fn save(
    replies: impl IntoIterator<Item = Reply>,
    flags: &str,
    expected: impl AsRef<[u8]>,
) -> Saved {
    let expected = expected.as_ref();
    let server = Server::start();
    server.script("/a", replies);
    let workspace = Workspace::with_urls([server.url("/a")]);
    let flags = flags.replace("URL", &server.url("/a"));
    if flags.contains("--url") {
        workspace.write("in.txt", format!("api_key\n{KEY}\n"));
    }
    let ran = workspace.batch(&format!("in.txt --save out {flags}")).exits(0);
    let result = &workspace.results()[0];
    let path = result["file"].as_str().unwrap();
    assert!(std::fs::read(workspace.path(path)).unwrap() == expected);
    assert_eq!((&result["bytes"], workspace.files("out").len()), (&expected.len().into(), 1));
    if ran.stderr.contains("stays in 1 saved file") {
        assert_eq!(workspace.path(path).metadata().unwrap().permissions().mode() & 0o77, 0);
        return Saved::Private;
    }
    if result["masked"] == true { Saved::Masked } else { Saved::Open }
}

fn header(key: &str) -> String {
    format!("-H 'X-Api-Key: {key}'")
}

/// Text of this length, with a word at each of these offsets.
fn text(length: usize, word: &str, offsets: impl IntoIterator<Item = usize>) -> String {
    let mut text = ".".repeat(length);
    offsets.into_iter().for_each(|at| text.replace_range(at..at + word.len(), word));
    text
}

#[test]
fn a_credential_is_masked_wherever_it_stands_in_text() {
    // At both ends, and across edges at which the file may be cut into pieces.
    let offsets = || (1..10).map(|it| (it << 17) - 2 * it).chain([0, 1_300_000 - 17]);
    for echo in [KEY, &KEY.replace('/', "%2F")] {
        let [body, masked] =
            [echo, &"*".repeat(echo.len())].map(|it| text(1_300_000, it, offsets()));
        assert_eq!(save([Reply::ok(body.clone())], &header(KEY), &masked), Saved::Masked);
        let of_row = "--url 'URL?api_key={api_key}'";
        assert_eq!(save([Reply::ok(body.clone()).gzip()], of_row, &masked), Saved::Masked);
        let flags = header(KEY) + " --no-mask";
        assert_eq!(save([Reply::ok(body.clone())], &flags, &body), Saved::Open);
    }
}

#[test]
fn a_credential_is_masked_in_a_large_file_and_across_a_resume() {
    let (length, cut) = (5_000_000, 3_000_007);
    let [body, masked] = [KEY, &"*".repeat(KEY.len())].map(|it| text(length, it, [3_000_000]));
    let whole = Reply::ok(body.clone()).header("etag", "\"1\"");
    let range = format!("bytes {cut}-{}/{length}", length - 1);
    let rest = Reply { status: 206, ..whole.clone() }.body(body[cut..].to_owned());
    let resumed = vec![whole.clone().cut_after(cut), rest.header("content-range", range)];
    for replies in [vec![whole], resumed] {
        assert_eq!(save(replies, &header(KEY), &masked), Saved::Masked);
    }
}

#[test]
fn a_file_that_a_mask_might_damage_is_kept_private_instead() {
    let with = |key| text(600_000, key, [100_000]);
    let plain = |body: String| (Reply::ok(body.clone()), body);
    let summed = Reply::ok(with(KEY)).header("repr-digest", "sha-256=:c3Vt:");
    for (key, (reply, body)) in [
        (KEY, plain(with(KEY) + "\0")),
        (KEY, (summed, with(KEY))),
        ("password1234", plain(with("password1234"))),
        ("postgres", plain(with("postgres"))),
    ] {
        assert_eq!(save([reply], &header(key), &body), Saved::Private);
    }
    let wide = Vec::from_iter(format!("\u{feff}{KEY}").encode_utf16().flat_map(u16::to_le_bytes));
    assert_eq!(save([Reply::ok(wide.clone())], &header(KEY), &wide), Saved::Private);
    for (key, word) in [("postgres", "postgresql"), ("secret", "secret"), (KEY, "CANARY7x1k9")] {
        assert_eq!(save([Reply::ok(with(word))], &header(key), with(word)), Saved::Open);
    }
}
