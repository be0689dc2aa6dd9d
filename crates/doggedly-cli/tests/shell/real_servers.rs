//! Transfers with nginx and the reference tus server, through a link that keeps breaking.

use std::io::{self, BufRead, BufReader, Read};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::{Child, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;

use crate::support::{Folder, Ran, noise, wait_until};

const CUT_AFTER: u64 = 100_000;
const SIZE: usize = 6_000_000;

pub struct Running(pub Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

trait Stream: Read + io::Write + Send + Sized + 'static {
    fn split(self) -> (Self, Self);
    fn end(&self, how: Shutdown);
}

impl Stream for TcpStream {
    fn split(self) -> (Self, Self) {
        (self.try_clone().unwrap(), self)
    }

    fn end(&self, how: Shutdown) {
        let _ = self.shutdown(how);
    }
}

impl Stream for std::os::unix::net::UnixStream {
    fn split(self) -> (Self, Self) {
        (self.try_clone().unwrap(), self)
    }

    fn end(&self, how: Shutdown) {
        let _ = self.shutdown(how);
    }
}

/// Passes bytes to a server and back, and cuts each connection once either way has carried its share.
struct Link {
    url: String,
    cuts: Arc<AtomicUsize>,
    /// After this many cuts it carries nothing, so that a transfer cannot outrun the test.
    most_cuts: Arc<AtomicUsize>,
}

impl Link {
    fn to<S: Stream>(share: u64, connect: impl Fn() -> S + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let link = Self {
            url: format!("http://{}", listener.local_addr().unwrap()),
            cuts: Arc::default(),
            most_cuts: Arc::new(usize::MAX.into()),
        };
        let (cuts, most_cuts) = (link.cuts.clone(), link.most_cuts.clone());
        thread::spawn(move || {
            let open = |_: &TcpStream| cuts.load(SeqCst) < most_cuts.load(SeqCst);
            for client in listener.incoming().flatten().filter(open) {
                let (client, server) = (client.split(), connect().split());
                carry(client.0, server.0, share, cuts.clone());
                carry(server.1, client.1, share, cuts.clone());
            }
        });
        link
    }

    /// Kills the command five times, each after a few more cuts, and then lets it finish.
    fn survive(&self, folder: &Folder, script: &str) -> Ran {
        for kill in 1..=5 {
            self.most_cuts.store(kill * 5 + 2, SeqCst);
            let mut command = folder.command(&format!("exec {script} $PATIENT"));
            let _killed = Running(command.stderr(Stdio::null()).spawn().unwrap());
            wait_until(|| self.cuts.load(SeqCst) >= kill * 5);
        }
        self.most_cuts.store(usize::MAX, SeqCst);
        folder.sh(&format!("{script} $PATIENT")).ends(0, "")
    }
}

fn carry(from: impl Stream, mut to: impl Stream, share: u64, cuts: Arc<AtomicUsize>) {
    thread::spawn(move || {
        let cut = io::copy(&mut from.take(share), &mut to).is_ok_and(|carried| carried == share);
        cuts.fetch_add(cut.into(), SeqCst);
        // A server that has said its last word may still be reading, so that the word arrives.
        to.end(if cut { Shutdown::Both } else { Shutdown::Write });
    });
}

fn nginx(folder: &Folder, directives: &str, share: u64) -> (Running, Link) {
    let socket = folder.path("nginx.sock");
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path tmp;"))
        .concat();
    let server = format!("server {{ listen unix:{}; {directives} }}", socket.display());
    let main = "daemon off; master_process off; pid nginx.pid; error_log stderr crit; events {}";
    folder.write("nginx.conf", format!("{main} http {{ access_log off; {temporary} {server} }}"));
    let mut nginx = Running(
        folder
            .command("PATH=$PATH:/usr/sbin exec nginx -p \"$PWD\" -e stderr -c nginx.conf")
            .spawn()
            .unwrap(),
    );
    let connect = move || std::os::unix::net::UnixStream::connect(&socket);
    wait_until(|| {
        assert!(nginx.0.try_wait().unwrap().is_none(), "nginx did not start; is it installed?");
        connect().is_ok()
    });
    (nginx, Link::to(share, move || connect().unwrap()))
}

#[test]
fn a_download_from_nginx_survives_cuts_and_kills() {
    let folder = Folder::new();
    folder.write("source", noise(1, SIZE));
    let (_nginx, link) = nginx(&folder, "root .;", CUT_AFTER);
    let hash = &folder.sh("touch -t 202001010000 source; sha256sum source").stdout[..64];
    link.survive(&folder, &format!("doggedly get {}/source -o copy --sha256 {hash}", link.url))
        .ends(0, "going on from");
    assert!(folder.bytes("copy") == noise(1, SIZE));
    assert!((50..100).contains(&link.cuts.load(SeqCst)), "{:?} cuts", link.cuts);
}

#[test]
fn a_file_that_changes_on_nginx_midway_is_not_mixed() {
    let folder = Folder::new();
    folder.write("source", noise(1, 500_000));
    folder.write("next", noise(2, 500_000));
    let (_nginx, link) = nginx(&folder, "root .;", CUT_AFTER);
    let get = format!("doggedly get {}/source -o copy", link.url);
    folder
        .sh(&format!("touch -t 202001010000 source; touch -t 202101010000 next; {get} --wait 1h --deadline 1m"))
        .ends(1, "are kept");
    folder.sh(&format!("mv next source; {get} $FAST")).ends(0, "no longer the same");
    assert!(folder.bytes("copy") == noise(2, 500_000));
}

/// Runs a command in the very second of `source`'s last change, and then changes that once more
/// within the same second.
fn race(folder: &Folder, size: usize, command: &str) {
    folder.write("source", noise(1, size));
    folder.write("next", noise(2, size));
    let script = format!(
        "rm -rf copy*; touch source; {command}; [ $(date +%s) = $(stat -c %Y source) ] || exit
         touch -r source next; mv next source"
    );
    wait_until(|| folder.sh(&script).status == 0);
}

#[test]
fn a_file_that_changes_on_nginx_in_the_second_of_its_download_is_fetched_again() {
    let folder = Folder::new();
    let (_nginx, link) = nginx(&folder, "root .;", u64::MAX);
    let get = format!("doggedly get {}/source -o copy", link.url);
    race(&folder, 1000, &get);
    assert!(folder.bytes("copy") == noise(1, 1000));
    folder
        .sh(&format!("until [ $(date +%s) -gt $(stat -c %Y source) ]; do sleep 0.05; done; {get}"));
    assert!(folder.bytes("copy") == noise(2, 1000));
    folder.sh(&get).ends(0, "unchanged");
}

#[test]
fn a_part_from_the_second_in_which_the_file_changes_on_nginx_is_not_continued() {
    for (command, copy) in [
        ("get $(cat url) -o copy", "copy"),
        ("batch url -o copy.jsonl --save copy --save-as {name}.bin", "copy/source.bin"),
    ] {
        let folder = Folder::new();
        let (_nginx, link) = nginx(&folder, "root .;", CUT_AFTER);
        folder.write("url", format!("{}/source", link.url));
        let cut = format!("doggedly {command} --wait 1h --deadline 1m; rm -f copy.jsonl*");
        race(&folder, SIZE, &cut);
        assert!(link.cuts.load(SeqCst) > 0);
        folder.sh(&format!("doggedly {command} $PATIENT")).ends(0, "");
        assert!(folder.bytes(copy) == noise(2, SIZE), "{command}");
    }
}

fn tus_server(folder: &Folder) -> (Running, u16) {
    assert!(
        std::env::var_os("DOGGEDLY_TEST_TOOLS").is_some(),
        "this needs @tus/server: run it through scripts/test"
    );
    folder.write("tus-server.cjs", include_str!("tus-server.cjs"));
    let mut command = folder.command("exec node tus-server.cjs stored");
    let mut tus = Running(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap());
    let line = BufReader::new(tus.0.stdout.take().unwrap()).lines().next();
    let port: u16 = line.expect("the tus server did not start").unwrap().parse().unwrap();
    (tus, port)
}

#[test]
fn an_upload_to_the_reference_server_survives_cuts_and_kills() {
    let folder = Folder::new();
    folder.write("source", noise(1, SIZE));
    let (_tus, port) = tus_server(&folder);
    let link = Link::to(CUT_AFTER, move || TcpStream::connect(("127.0.0.1", port)).unwrap());

    let ran = link.survive(&folder, &format!("doggedly put source {}/files", link.url));
    let id = ran.stdout.trim().rsplit('/').next().unwrap();
    assert!(folder.bytes(&format!("stored/{id}")) == noise(1, SIZE));
    assert!(link.cuts.load(SeqCst) >= 50);
    // The upload and its description: no run began a second one.
    assert_eq!(folder.list("stored").len(), 2);
}

#[test]
fn an_upload_fits_itself_to_the_default_limit_of_nginx() {
    let folder = Folder::new();
    folder.write("source", noise(1, SIZE));
    let (_tus, port) = tus_server(&folder);
    let proxy = format!(
        "location / {{ proxy_pass http://127.0.0.1:{port}; proxy_set_header Host $http_host; }}"
    );
    let (_nginx, link) = nginx(&folder, &proxy, u64::MAX);
    let ran = folder.sh(&format!("doggedly put $PATIENT source {}/files", link.url)).ends(0, "");
    let id = ran.stdout.trim().rsplit('/').next().unwrap();
    assert!(folder.bytes(&format!("stored/{id}")) == noise(1, SIZE));
}
