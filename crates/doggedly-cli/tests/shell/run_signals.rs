//! `doggedly run`: time limits, signals and terminals.

use std::fs::File;
use std::io::{Read, Write};
use std::process::{Child, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::support::{Folder, Ran, wait_until};

/// Fails its first try only by running out of time, leaving a child that ignores SIGTERM too.
/// The second try succeeds if both are gone.
const STUBBORN: &str = r#"
if [ -s pids ]; then for pid in $(cat pids); do kill -0 $pid 2>/dev/null && exit 126; done; exit 0; fi
trap '' TERM
(sleep 600 & echo $! >orphan)
sleep 600 &
echo $$ $! $(cat orphan) >pids
wait
"#;

fn start(folder: &Folder, script: &str) -> Child {
    let child =
        folder.command(script).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    wait_until(|| !folder.text("ready").is_empty());
    child
}

fn signal(child: Child, signal: Signal) -> Ran {
    kill(Pid::from_raw(child.id() as i32), signal).unwrap();
    child.wait_with_output().unwrap().into()
}

#[test]
fn a_timed_out_try_is_gone_before_the_next() {
    let folder = Folder::new();
    folder.write("job", STUBBORN);
    folder
        .sh("doggedly run $PATIENT --attempt-timeout 1s --kill-after 50ms --if-exit 9 -- sh job")
        .ends(0, "timed out");
}

#[test]
fn what_a_failed_try_left_running_is_gone_before_the_next() {
    let folder = Folder::new();
    folder.write("job", STUBBORN.replace("wait", "exit 1"));
    folder.sh("doggedly run $FAST --kill-after 50ms -- sh job").ends(0, "succeeded on attempt 2");
}

#[test]
fn the_deadline_cuts_a_try_and_exits_124() {
    let ran = Folder::new().sh("doggedly run $FAST --deadline 0.5 -- sh -c 'echo half; sleep 600'");
    assert_eq!(ran.ends(124, "giving up (deadline)").stdout, "");
}

#[test]
fn a_signal_reaches_the_command_and_is_not_retried() {
    for (sent, trap, status) in [
        (Signal::SIGTERM, ":", 143),
        (Signal::SIGINT, ":", 130),
        (Signal::SIGTERM, "trap \"exit 3\" TERM", 3),
    ] {
        let folder = Folder::new();
        let body = format!("{trap}; echo >>ready; while :; do sleep 0.05; done");
        let child = start(&folder, &format!("exec doggedly run $FAST -- sh -c '{body}'"));
        signal(child, sent).ends(status, "");
        assert_eq!(folder.text("ready"), "\n");
    }
}

#[test]
fn a_signal_ends_a_wait_at_once() {
    let folder = Folder::new();
    let child = start(&folder, "exec doggedly run --wait 1h -- false 2>ready");
    signal(child, Signal::SIGTERM).ends(143, "");
}

#[test]
fn an_ignored_signal_stays_ignored() {
    let body = "kill -HUP $PPID $$; sleep 0.1; [ $DOGGEDLY_ATTEMPT = 2 ]";
    Folder::new()
        .sh(&format!("trap '' HUP; doggedly run $FAST -- sh -c '{body}'"))
        .ends(0, "succeeded on attempt 2");
}

#[cfg(target_os = "linux")]
#[test]
fn killing_the_wrapper_kills_the_command() {
    let folder = Folder::new();
    let child = start(&folder, "exec doggedly run -- sh -c 'echo >ready; exec sleep 600'");
    // This returns only once the command has let go of stderr.
    signal(child, Signal::SIGKILL).ends(-1, "");
}

/// A script in the foreground of a terminal of its own.
#[cfg(target_os = "linux")]
pub struct Terminal {
    keyboard: File,
    screen: String,
    child: Child,
}

#[cfg(target_os = "linux")]
impl Terminal {
    pub fn open(folder: &Folder, script: &str) -> Self {
        folder.write("session", script);
        let pty = nix::pty::openpty(None, None).unwrap();
        let side = || pty.slave.try_clone().unwrap();
        let mut command = folder.command("exec setsid --ctty bash session");
        let child = command.stdin(side()).stdout(side()).stderr(side()).spawn().unwrap();
        Self { keyboard: pty.master.into(), screen: String::new(), child }
    }

    pub fn answer(&mut self, prompt: &str, keys: &str) {
        while !self.screen.contains(prompt) {
            let mut buffer = [0; 1024];
            let count = self
                .keyboard
                .read(&mut buffer)
                .unwrap_or_else(|_| panic!("no {prompt:?} in {:?}", self.screen));
            self.screen += &String::from_utf8_lossy(&buffer[..count]);
        }
        self.keyboard.write_all(keys.as_bytes()).unwrap();
    }

    pub fn status(mut self) -> Option<i32> {
        self.child.wait().unwrap().code()
    }
}

#[cfg(target_os = "linux")]
#[test]
fn on_a_terminal_each_try_can_prompt() {
    let folder = Folder::new();
    let body = "[ -t 0 ] && [ -t 1 ] && echo word $DOGGEDLY_ATTEMPT? && read word </dev/tty && [ $word = right ]";
    let mut terminal =
        Terminal::open(&folder, &format!("doggedly run $FAST --deadline 1m -- sh -c '{body}'"));
    terminal.answer("word 1?", "wrong\n");
    terminal.answer("word 2?", "right\n");
    assert_eq!(terminal.status(), Some(0));
}

#[cfg(target_os = "linux")]
#[test]
fn ctrl_c_arrives_once_and_is_not_retried_even_if_the_command_exits_1() {
    let folder = Folder::new();
    let body = "trap \"echo >>caught\" INT; echo ready; until [ -e caught ]; do sleep 0.01; done; sleep 0.3; exit 1";
    let mut terminal =
        Terminal::open(&folder, &format!("exec doggedly run $FAST --log log -- sh -c '{body}'"));
    terminal.answer("ready", "\x03");
    assert_eq!(terminal.status(), Some(1));
    assert_eq!((folder.text("caught").len(), folder.records("log").len()), (1, 1));
    assert_eq!(folder.records("log")[0]["final_state"], "cancelled");
}

#[cfg(target_os = "linux")]
#[test]
fn ctrl_c_ends_the_script_around_it() {
    let folder = Folder::new();
    let mut terminal = Terminal::open(
        &folder,
        "doggedly run -- sh -c 'echo ready; exec sleep 600'; touch went-on",
    );
    terminal.answer("ready", "\x03");
    assert_eq!(terminal.status(), None);
    assert!(!folder.path("went-on").exists());
}

#[cfg(target_os = "linux")]
#[test]
fn on_a_terminal_a_timeout_ends_the_try_and_nothing_else() {
    let folder = Folder::new();
    folder.write("job", STUBBORN);
    let script = "exec doggedly run $PATIENT --attempt-timeout 1s --kill-after 50ms -- sh job 2> >(cat >messages)";
    assert_eq!(Terminal::open(&folder, script).status(), Some(0));
    wait_until(|| folder.text("messages").contains("timed out"));
}
