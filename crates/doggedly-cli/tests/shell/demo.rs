//! `doggedly demo`.

use crate::support::Folder;

#[test]
fn keeps_its_promises_behind_a_proxy_and_leaves_nothing_behind() {
    let (folder, server) = (Folder::new(), doggedly_flaky::Server::start());
    let proxy = server.closed_url("");
    let ran = folder
        .sh(&format!("unset NO_PROXY no_proxy; HTTP_PROXY={proxy} TMPDIR=$PWD doggedly demo"))
        .ends(0, "4 failed");
    assert!(ran.stdout.contains("✓ 997 of 997") && ran.stdout.contains("unsafe"), "{}", ran.stdout);
    assert!(folder.list("").is_empty());
}

#[test]
fn leaves_nothing_behind_when_stopped() {
    let folder = Folder::new();
    let script = "mkdir tmp; TMPDIR=$PWD/tmp doggedly demo >shown & until grep -q 0.0s shown; do sleep 0.01; done; kill $!; wait $!";
    folder.sh(script).ends(143, "");
    assert!(folder.list("tmp").is_empty());
}
