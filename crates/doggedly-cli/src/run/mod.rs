//! `doggedly run`: any command, tried until it succeeds.
//!
//! It starts no async runtime: wrapping a quick command must cost next to nothing.

mod args;
mod attempts;
pub(crate) mod hook;
pub(crate) mod input;
mod messages;
mod output;
pub(crate) mod processes;
pub(crate) mod program;
mod pump;
pub(crate) mod search;
mod sharing;
mod signals;
mod spool;
pub(crate) mod unstartable;

use std::ffi::OsStr;
use std::io::ErrorKind;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::Context;
use doggedly::{clock, idempotency};
use doggedly_core::{Failure, Next, Reason, Work};
use doggedly_http::client::Log;
use nix::sys::signal::Signal;

pub use args::{Args, hide_if_for_http};
pub use attempts::AttemptArgs;
use input::Input;
use output::{Output, Relay};
use processes::{Ending, Processes, Supervisor};
use pump::Pump;
use sharing::Sharing;
use unstartable::Unstartable;

// The statuses that timeout(1) uses.
const TIMED_OUT: u8 = 124;
pub const OWN_ERROR: u8 = 125;

const UNREADABLE: &str = "cannot read the command's input";

pub fn run(args: Args) -> anyhow::Result<u8> {
    Ok(retry(&args).unwrap_or_else(|error| {
        crate::complain(&error);
        error.downcast_ref::<Unstartable>().map_or(OWN_ERROR, Unstartable::status)
    }))
}

fn retry(args: &Args) -> anyhow::Result<u8> {
    let policy = args.policy.policy()?;
    let timed = policy.deadline().or(policy.attempt_timeout()).is_some();
    let sharing = Sharing::connect(args)?;
    let mut run = Runner {
        args,
        // Arguments may hold secrets, so only the program is ever named.
        name: args.command[0].to_string_lossy().into_owned(),
        log: args.log.open()?.map(|log| (log, idempotency::fresh_key())),
        inputs: Input::all(&args.command, args.max_buffer).context(UNREADABLE)?,
        output: Output::new(args.stream, args.attempts.searches(), args.max_buffer)?,
        supervisor: Supervisor::new(timed, args.attempts.kill_after)?,
    };
    let (mut call, mut last_status) = (sharing.call(&policy), None);
    loop {
        if let Err(reason) = sharing.begin(&mut call) {
            run.tell_held(reason);
            return Ok(last_status.unwrap_or(if reason == Reason::Deadline {
                TIMED_OUT
            } else {
                OWN_ERROR
            }));
        }
        let mut attempt =
            run.attempt(call.attempts(), call.cut_at(clock::now).map(clock::until))?;
        let status = *last_status.insert(attempt.ending.status());
        let verdict = (status != 0).then(|| {
            let verdict = call.failed(clock::now(), &attempt.failure, &mut clock::rng());
            sharing.publish();
            let cancelled = run.supervisor.stopped_by.map(|_| Next::Stop(Reason::Cancelled));
            (verdict.kind, cancelled.unwrap_or(verdict.next))
        });
        run.tell(&attempt, verdict)?;
        let Some((_, Next::Retry { wait })) = verdict else {
            let signal = run
                .supervisor
                .stopped_by
                .filter(|by| attempt.ending == Ending::Killed(by.signal as i32));
            return Ok(signal.map_or(status, signals::Received::status));
        };
        let due = clock::now() + wait;
        run.supervisor.clear(&mut attempt.processes);
        if let Some(signal) = run.supervisor.stopped_by {
            return Ok(signal.status());
        }
        std::thread::sleep(clock::until(due));
    }
}

/// What a program's limit is called, wherever the program lies.
pub fn program_name(program: &OsStr) -> String {
    Path::new(program).file_name().unwrap_or(program).to_string_lossy().into_owned()
}

struct Runner<'a> {
    args: &'a Args,
    name: String,
    /// With the id that this run has in it.
    log: Option<(Log, String)>,
    inputs: Vec<Input>,
    output: Output,
    supervisor: Supervisor,
}

struct Attempted {
    number: u32,
    processes: Processes,
    ending: Ending,
    elapsed: Duration,
    /// What the engine is told, unless the try succeeded.
    failure: Failure,
    /// What stands in the way of another try.
    obstacle: Option<String>,
    /// Whoever read the output has left.
    unread: bool,
}

impl Runner<'_> {
    fn attempt(&mut self, number: u32, limit: Option<Duration>) -> anyhow::Result<Attempted> {
        let mut command = Command::new(&self.args.command[0]);
        command.args(&self.args.command[1..]).env("DOGGEDLY_ATTEMPT", number.to_string());
        self.inputs.iter_mut().try_for_each(|it| it.attach(&mut command)).context(UNREADABLE)?;
        let pumps = self.output.attach(&mut command)?;
        let started = Instant::now();
        let mut processes = self
            .supervisor
            .start(command)
            .map_err(|cause| Unstartable { name: self.name.clone(), cause })?;
        let mut ending = self.supervisor.wait(&mut processes, limit);
        let elapsed = started.elapsed();

        let mut lost_input = None;
        for input in &mut self.inputs {
            lost_input = lost_input.or(input.detach().context(UNREADABLE)?);
        }
        let relays: Vec<Relay> = pumps.into_iter().map(Pump::finish).collect();
        let failure = self.args.attempts.failure(ending, relays.iter().map(|it| &it.searches));
        let released = relays.iter().find_map(|relay| relay.released.as_ref());
        let obstacle = released
            .map(|why| format!("its output {why}, so it was passed on"))
            .or(lost_input.map(|why| format!("its input {why}")));
        let mut unread = ending.status() != 0 && self.output.is_unread();
        for relay in relays {
            match relay.deliver(ending.status() == 0) {
                // What would have become of the command, had it written there itself.
                Err(error) if error.kind() == ErrorKind::BrokenPipe => {
                    ending = Ending::Killed(Signal::SIGPIPE as i32);
                    unread = true;
                }
                result => result.context("cannot pass on the command's output")?,
            }
        }

        let work = Work { replayable: obstacle.is_none(), ..Work::default() };
        let failure = if unread { failure.with_wanted(false) } else { failure }.with_work(work);
        Ok(Attempted { number, processes, ending, elapsed, failure, obstacle, unread })
    }
}
