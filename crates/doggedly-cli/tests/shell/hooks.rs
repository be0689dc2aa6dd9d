//! The processes of `--token-cmd` and `--on-halt`.

use doggedly_flaky::{Reply, Server};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::real_servers::Running;
use crate::run_signals::Terminal;
use crate::support::{Folder, wait_until};

/// Holds a lock through an orphan and a child, neither of which heeds SIGTERM.
const STUBBORN: &str =
    "trap '' TERM; exec 9>lock; flock 9; (sleep 150 &); sleep 150 & echo >ready; wait";

fn start(script: &str, reply: Reply) -> (Folder, Server, Running) {
    let (folder, server) = (Folder::new(), Server::start());
    server.handle(move |_| Some(reply.clone()));
    folder.write("hook", STUBBORN);
    folder.write("urls", server.url("/a"));
    let run = Running(folder.command(&format!("exec doggedly {script} 2>said")).spawn().unwrap());
    wait_until(|| folder.path("ready").exists());
    (folder, server, run)
}

fn signal(run: &Running, signal: Signal) {
    kill(Pid::from_raw(run.0.id() as i32), signal).unwrap();
}

fn wait_until_gone(folder: &Folder) {
    wait_until(|| folder.sh("flock -n lock true").status == 0);
}

#[test]
fn a_token_command_ends_with_the_program() {
    let (folder, _server, run) = start("batch urls -q --token-cmd '. ./hook'", Reply::ok(""));
    signal(&run, Signal::SIGTERM);
    wait_until_gone(&folder);
}

#[test]
fn a_token_command_ends_when_it_is_given_up() {
    let script = "batch urls -q --token-cmd '[ -e once ] && . ./hook; touch once; echo token'";
    let (folder, _server, run) = start(script, Reply::status(401));
    signal(&run, Signal::SIGTERM);
    signal(&run, Signal::SIGINT);
    wait_until_gone(&folder);
}

#[test]
fn a_halt_hook_ends_with_a_killed_program() {
    let later = Reply::status(429).retry_after(86_400);
    let (folder, _server, run) = start("batch urls -q --on-halt '. ./hook'", later);
    signal(&run, Signal::SIGKILL);
    wait_until_gone(&folder);
}

#[test]
fn a_token_command_can_prompt_and_leave_an_agent_running() {
    let (folder, server) = (Folder::new(), Server::start());
    folder.write("urls", server.script("/a", [Reply::ok("")]));
    let agent =
        "(timeout 150 sh -c \"until [ -e go ]; do sleep 0.01; done\"; touch alive) >/dev/null &";
    let hook = format!("{agent} echo word? >/dev/tty; read word </dev/tty; echo $word");
    let script = format!("trap '' HUP; doggedly batch urls -q --token-cmd '{hook}'");
    let mut terminal = Terminal::open(&folder, &script);
    terminal.answer("word?", "sesame\n");
    assert_eq!(terminal.status(), Some(0));
    assert_eq!(server.log()[0].header("authorization"), Some("Bearer sesame"));
    folder.write("go", "");
    wait_until(|| folder.path("alive").exists());
}
