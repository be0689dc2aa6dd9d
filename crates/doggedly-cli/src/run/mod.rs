//! `doggedly run`: any command, tried until it succeeds.
//!
//! It starts no async runtime: wrapping a quick command must cost next to nothing.

mod input;
mod os;
mod output;
mod processes;
mod pump;
mod search;
mod signals;
mod spool;
mod unstartable;

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::process::Command;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Context;
use bytesize::ByteSize;
use doggedly::{clock, idempotency};
use doggedly_core::{
    Call, Failure, FinalState, Kind, Next, Reason, Record, Step, Upstream, Work, parse_duration,
};
use doggedly_http::client::Log;
use nix::sys::signal::Signal;
use regex::bytes::Regex;

use crate::common::progress::say;
use crate::common::{LogArgs, PolicyArgs, words};
use input::Input;
use output::{Output, Relay};
use processes::{Ending, Processes, Supervisor};
use pump::Pump;
use unstartable::{CANNOT_RUN, NOT_FOUND, Unstartable};

// The statuses that timeout(1) uses.
const TIMED_OUT: u8 = 124;
const OWN_ERROR: u8 = 125;

/// Policy flags that mean nothing to a command, and so are left out of the help.
const FOR_HTTP_ONLY: [&str; 6] = [
    "connect-timeout",
    "read-timeout",
    "max-retry-after",
    "statuses",
    "idempotency-header",
    "idempotency-ttl",
];

const EXAMPLES: &str = "\
Examples:
  doggedly run -- npm ci
  doggedly run --attempts 6 --attempt-timeout 2m -- git fetch
  doggedly run --if-exit 75 --if-output 'timed out|connection reset' -- ./deploy
  doggedly run --attempts unlimited --deadline 1m -- pg_isready
  doggedly run -- curl -fsS https://api.example.com/items | jq .

Exit status: the command's last; 124 if time ran out during a try; 125 for doggedly's own errors;
126 if the command cannot be run; 127 if it is not found.";

/// Run a command until it succeeds
///
/// Every try gets the same stdin, and its number in DOGGEDLY_ATTEMPT. A pipe or a file gets only
/// the output of the try that succeeded; that of failed tries goes to stderr.
#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES, mut_args = hide_if_for_http)]
pub struct Args {
    /// Retry only these exit statuses, or what --if-output matches
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = exit_status)]
    if_exit: Vec<u8>,
    /// Retry only failures whose stdout or stderr matches, or what --if-exit lists
    #[arg(long, value_name = "REGEX", value_parser = search::pattern, allow_hyphen_values = true)]
    if_output: Option<Regex>,
    /// Pass on every try's output as it comes, also to a pipe or a file
    #[arg(long)]
    stream: bool,
    /// The most input or output to keep; past it, all is passed on and that try is the last
    #[arg(long, value_name = "SIZE", default_value = "1GiB")]
    max_buffer: ByteSize,
    /// The time between SIGTERM and SIGKILL for a try that must end
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = parse_duration)]
    kill_after: Duration,
    /// Say nothing about retries
    #[arg(short, long)]
    quiet: bool,
    #[command(flatten)]
    log: LogArgs,
    /// The command and its arguments; for shell syntax use: sh -c '...'
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    policy: PolicyArgs,
}

fn hide_if_for_http(flag: clap::Arg) -> clap::Arg {
    if FOR_HTTP_ONLY.contains(&flag.get_id().as_str()) { flag.hide(true) } else { flag }
}

fn exit_status(text: &str) -> Result<u8, &'static str> {
    match text.trim().parse() {
        Ok(CANNOT_RUN | NOT_FOUND) => {
            Err("126 and 127 mean that a command cannot be run, and are never retried")
        }
        Ok(status @ 1..) => Ok(status),
        _ => Err("give failing exit statuses, 1 to 255, as in 1,75"),
    }
}

pub fn run(args: Args) -> anyhow::Result<u8> {
    Ok(retry(&args).unwrap_or_else(|error| {
        say(&format!("{error:#}"));
        error.downcast_ref::<Unstartable>().map_or(OWN_ERROR, Unstartable::status)
    }))
}

fn retry(args: &Args) -> anyhow::Result<u8> {
    let policy = args.policy.policy()?;
    let timed = policy.deadline().or(policy.attempt_timeout()).is_some();
    let mut run = Run {
        args,
        // Arguments may hold secrets, so only the program is ever named.
        name: args.command[0].to_string_lossy().into_owned(),
        log: args.log.open()?.map(|log| (log, idempotency::fresh_key())),
        input: Input::new(args.max_buffer).context("cannot read stdin")?,
        output: Output::new(args.stream, args.if_output.clone(), args.max_buffer)?,
        supervisor: Supervisor::new(timed, args.kill_after)?,
    };
    let mut call = Call::new(&policy, None::<&Upstream>);
    let mut status = TIMED_OUT;
    while let Step::Go = call.begin(clock::now) {
        let mut tried = run.try_once(call.attempts(), call.cut_at(clock::now).map(clock::until))?;
        status = tried.ending.status();
        let verdict = (status != 0).then(|| {
            let verdict = call.failed(clock::now(), &tried.failure, &mut clock::rng());
            let cancelled = run.supervisor.stopped_by.map(|_| Next::Stop(Reason::Cancelled));
            (verdict.kind, cancelled.unwrap_or(verdict.next))
        });
        run.tell(&tried, verdict)?;
        let Some((_, Next::Retry { wait })) = verdict else {
            let signal = run
                .supervisor
                .stopped_by
                .filter(|by| tried.ending == Ending::Killed(by.signal as i32));
            return Ok(signal.map_or(status, signals::Received::status));
        };
        let due = clock::now() + wait;
        run.supervisor.clear(&mut tried.processes);
        if let Some(signal) = run.supervisor.stopped_by {
            return Ok(signal.status());
        }
        std::thread::sleep(clock::until(due));
    }
    Ok(status)
}

struct Run<'a> {
    args: &'a Args,
    name: String,
    /// With the id that this run has in it.
    log: Option<(Log, String)>,
    input: Input,
    output: Output,
    supervisor: Supervisor,
}

struct Tried {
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

impl Run<'_> {
    fn try_once(&mut self, number: u32, limit: Option<Duration>) -> anyhow::Result<Tried> {
        let mut command = Command::new(&self.args.command[0]);
        command.args(&self.args.command[1..]).env("DOGGEDLY_ATTEMPT", number.to_string());
        self.input.attach(&mut command).context("cannot read stdin")?;
        let pumps = self.output.attach(&mut command)?;
        let started = Instant::now();
        let mut processes = self
            .supervisor
            .start(command)
            .map_err(|cause| Unstartable { name: self.name.clone(), cause })?;
        let mut ending = self.supervisor.wait(&mut processes, limit);
        let elapsed = started.elapsed();

        let lost_input = self.input.detach().context("cannot read stdin")?;
        let relays: Vec<Relay> = pumps.into_iter().map(Pump::finish).collect();
        let wanted = self.wants(ending, relays.iter().any(Relay::matched));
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

        let kind = if ending == Ending::TimedOut { Kind::ReadTimeout } else { Kind::Other };
        let work = Work { replayable: obstacle.is_none(), ..Work::default() };
        let failure = Failure::of(kind).with_wanted(wanted && !unread).with_work(work);
        Ok(Tried { number, processes, ending, elapsed, failure, obstacle, unread })
    }

    /// The user's rule on which failures are worth another try.
    fn wants(&self, ending: Ending, output_matched: bool) -> bool {
        let Args { if_exit, if_output, .. } = self.args;
        match ending {
            Ending::TimedOut => true,
            Ending::Exited(CANNOT_RUN | NOT_FOUND) => false,
            _ if if_exit.is_empty() && if_output.is_none() => true,
            _ => output_matched || if_exit.contains(&ending.status()),
        }
    }

    /// Puts a try on record. It has a verdict if it failed.
    fn tell(&self, tried: &Tried, verdict: Option<(Kind, Next)>) -> io::Result<()> {
        if let Some(message) =
            self.message(tried, verdict.map(|(_, next)| next)).filter(|_| !self.args.quiet)
        {
            say(&message);
        }
        let Some((log, id)) = &self.log else {
            return Ok(());
        };
        let (final_state, wait) = match verdict {
            None => (FinalState::Done, Duration::ZERO),
            Some((_, Next::Retry { wait })) => (FinalState::Retry, wait),
            Some((_, Next::Stop(reason))) => (FinalState::Stopped(reason), Duration::ZERO),
        };
        log.write(&Record {
            time: SystemTime::now(),
            request_id: id.into(),
            endpoint: (&self.name).into(),
            error_type: verdict.map(|(kind, _)| kind),
            attempt: tried.number,
            wait_ms: wait.as_millis() as u64,
            elapsed_ms: tried.elapsed.as_millis() as u64,
            final_state,
            ..Record::default()
        });
        log.flush()
    }

    fn message(&self, tried: &Tried, next: Option<Next>) -> Option<String> {
        let Tried { number, obstacle, .. } = tried;
        let Some(next) = next else {
            return (*number > 1).then(|| format!("{} succeeded on try {number}", self.name));
        };
        let happened = match tried.ending {
            Ending::Exited(status) => format!("exited with {status}"),
            Ending::Killed(number) => match Signal::try_from(number) {
                Ok(signal) => format!("was killed by {signal}"),
                Err(_) => format!("was killed by signal {number}"),
            },
            Ending::TimedOut => format!("timed out after {}", words::duration(tried.elapsed)),
        };
        let follows = match (next, obstacle) {
            (Next::Stop(Reason::Cancelled), _) => return None,
            _ if tried.unread => return None,
            (Next::Retry { wait }, _) => format!("trying again in {}", words::duration(wait)),
            (Next::Stop(Reason::Unsafe), Some(obstacle)) => {
                format!("no retry (unsafe): {obstacle}")
            }
            (Next::Stop(reason @ (Reason::Permanent | Reason::Unsafe)), _) => {
                format!("no retry ({reason})")
            }
            (Next::Stop(reason), _) => format!("giving up ({reason})"),
        };
        Some(format!("{} {happened} on try {number}; {follows}", self.name))
    }
}
