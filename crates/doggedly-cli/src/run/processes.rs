//! Starts a try's processes, waits for them, and ends them.
//!
//! A try gets a process group of its own, except under a terminal. There it stays in ours, so that
//! prompts, Ctrl-C and Ctrl-Z work as ever, and its processes are found by descent instead.

use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};

use doggedly_os::commands;
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::{Pid, getpgid, getpgrp};

use super::signals::{Received, Signals};
use super::unstartable::{CANNOT_RUN, NOT_FOUND};
use crate::common::words;

/// How often to look for processes whose end we are not told of.
pub const POLL: Duration = Duration::from_millis(10);

/// How long killed processes get to disappear. One in uninterruptible sleep never may.
pub const AFTER_KILL: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    Exited(u8),
    /// By the signal with this number: real-time signals have no names.
    Killed(i32),
    TimedOut,
}

impl From<ExitStatus> for Ending {
    fn from(status: ExitStatus) -> Self {
        status.signal().map_or(Self::Exited(status.code().unwrap_or_default() as u8), Self::Killed)
    }
}

impl Ending {
    /// The exit status as a shell would give it.
    pub fn status(self) -> u8 {
        match self {
            Self::Exited(code) => code,
            Self::Killed(signal) => 128 + signal as u8,
            Self::TimedOut => super::TIMED_OUT,
        }
    }

    /// Such as `exited with 1`.
    pub fn describe(self, elapsed: Duration) -> String {
        match self {
            Self::Exited(status) => format!("exited with {status}"),
            Self::Killed(number) => match Signal::try_from(number) {
                Ok(signal) => format!("was killed by {signal}"),
                Err(_) => format!("was killed by signal {number}"),
            },
            Self::TimedOut => format!("timed out after {}", words::duration(elapsed)),
        }
    }

    /// Whether it is what comes of a signal that asks to stop.
    pub fn is_by_request(self) -> bool {
        let stops = [Signal::SIGHUP, Signal::SIGINT, Signal::SIGTERM];
        stops.iter().any(|signal| self.status() == 128 + *signal as u8)
    }

    /// Whether a shell says that it could not run what it was given.
    pub fn is_unrunnable(self) -> bool {
        matches!(self, Self::Exited(CANNOT_RUN | NOT_FOUND))
    }
}

pub struct Supervisor {
    signals: Signals,
    shares_group: bool,
    /// Children that are no part of a try, such as the `tee` of `> >(tee log)`.
    bystanders: Vec<Pid>,
    kill_after: Duration,
    /// The signal that ends the run.
    pub stopped_by: Option<Received>,
}

/// The processes of one try.
pub struct Processes {
    leader: Pid,
    ending: Option<Ending>,
}

impl Supervisor {
    pub fn new(timed: bool, kill_after: Duration) -> io::Result<Self> {
        let shares_group = |has_terminal| has_terminal && (!timed || commands::lists_children());
        Self::with(shares_group, kill_after)
    }

    /// Keeps a try in our group wherever that can be, so that it gets all that is sent to that.
    pub fn within_our_group(kill_after: Duration) -> io::Result<Self> {
        Self::with(|has_terminal| has_terminal || commands::lists_children(), kill_after)
    }

    fn with(shares_group: impl FnOnce(bool) -> bool, kill_after: Duration) -> io::Result<Self> {
        commands::adopt_orphans();
        let has_terminal = std::fs::File::open("/dev/tty").is_ok();
        let shares_group = shares_group(has_terminal);
        Ok(Self {
            signals: Signals::watch(has_terminal)?,
            shares_group,
            bystanders: if shares_group { commands::children(Pid::this()) } else { Vec::new() },
            kill_after,
            stopped_by: None,
        })
    }

    /// Takes the command, whose copies of the pipes must close for their readers to see the end.
    pub fn start(&mut self, mut command: Command) -> io::Result<Processes> {
        if !self.shares_group {
            command.process_group(0);
        }
        commands::kill_with_us(&mut command);
        self.signals.enter_try();
        let leader = Pid::from_raw(command.spawn()?.id() as i32);
        Ok(Processes { leader, ending: None })
    }

    /// Waits for the command itself. If the time runs out, ends all its processes.
    pub fn wait(&mut self, processes: &mut Processes, limit: Option<Duration>) -> Ending {
        let (started, limit) = (Instant::now(), limit.unwrap_or(Duration::MAX));
        self.wait_while(processes, || limit.saturating_sub(started.elapsed()))
    }

    /// The same, asking how much time is `left` whenever that much has passed.
    pub fn wait_while(&mut self, processes: &mut Processes, left: impl Fn() -> Duration) -> Ending {
        let mut passed_on = Vec::new();
        let ending = loop {
            if let Some(ending) = processes.ending {
                break ending;
            }
            let left = left();
            if left.is_zero() {
                self.terminate(processes);
                break Ending::TimedOut;
            }
            passed_on.extend(self.attend(processes, left));
        };
        let late = self.signals.leave_try();
        let fatal =
            passed_on.into_iter().find(|received| ending == Ending::Killed(received.signal as i32));
        self.stopped_by = fatal.or(self.stopped_by).or(late);
        ending
    }

    /// Ends whatever a failed try left running, so that the next one does not overlap it.
    pub fn clear(&mut self, processes: &mut Processes) {
        self.signals.enter_try();
        self.terminate(processes);
        self.stopped_by = self.signals.leave_try().or(self.stopped_by);
    }

    fn terminate(&mut self, processes: &mut Processes) {
        processes.reap();
        // A stopped process acts on nothing until it is continued.
        if !(self.send(processes, Some(Signal::SIGTERM))
            | self.send(processes, Some(Signal::SIGCONT)))
        {
            return;
        }
        let started = Instant::now();
        while started.elapsed() < self.kill_after.saturating_add(AFTER_KILL) {
            let signal = (started.elapsed() >= self.kill_after).then_some(Signal::SIGKILL);
            if !self.send(processes, signal) {
                break;
            }
            self.attend(processes, POLL);
        }
    }

    /// Waits for one signal and deals with it. Returns it if it was meant for the command.
    fn attend(&mut self, processes: &mut Processes, within: Duration) -> Option<Received> {
        let received =
            self.signals.next(within).filter(|received| received.signal != Signal::SIGCHLD);
        if let Some(received) = received {
            // The terminal has told the whole group already, and twice often means "stop by force".
            // Its hangup alone may go to one process only.
            let told =
                self.shares_group && received.from_terminal && received.signal != Signal::SIGHUP;
            if !received.is_stop() {
                let _ = processes.ending.is_none().then(|| kill(processes.leader, received.signal));
            } else if !told {
                self.send(processes, Some(received.signal));
            }
            self.stopped_by =
                Some(received).filter(|received| received.is_stop()).or(self.stopped_by);
        }
        processes.reap();
        received
    }

    /// Signals all the try's processes, and says whether there were any.
    fn send(&self, processes: &Processes, signal: Option<Signal>) -> bool {
        if !self.shares_group {
            return killpg(processes.leader, signal).is_ok();
        }
        let mut members = commands::children(Pid::this());
        members.retain(|child| !self.bystanders.contains(child));
        if processes.ending.is_none() && !members.contains(&processes.leader) {
            members.push(processes.leader);
        }
        let mut next = 0;
        while let Some(&parent) = members.get(next) {
            members.extend(commands::children(parent));
            next += 1;
        }
        // A daemon that left the group is spared, as it would be by a signal to the group.
        members
            .retain(|&member| member == processes.leader || getpgid(Some(member)) == Ok(getpgrp()));
        members.into_iter().filter(|&member| kill(member, signal).is_ok()).count() > 0
    }
}

impl Processes {
    /// Collects every child that has ended, adopted ones too.
    fn reap(&mut self) {
        while let Some((child, status)) = commands::ended_child() {
            if child == self.leader {
                self.ending = Some(status.into());
            }
        }
    }
}
