//! Evaluating in a process of its own, which ends when an expression passes its limits.
//!
//! Nothing else can stop a built-in halfway, take its memory back, or outlive a stack overflow.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::process::{self, Child, ChildStdin, ChildStdout, Command, Stdio};
use std::sync::{Mutex, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use doggedly_os::process::{has_crashed, in_own_group, memory_in_use};

use super::subject::parse;
use super::{Error, Expression, Wanted};

/// Each is the least, and grows with the input.
const TIME: Duration = Duration::from_secs(2);
const MEMORY_BYTES: usize = 256 << 20;

const CHECK_EVERY: Duration = Duration::from_millis(5);
/// A longer time between two checks counts as this much, since the process was probably suspended.
const LONGEST_GAP: Duration = Duration::from_millis(50);

/// The evaluator's exit statuses.
const TOO_LONG: i32 = 70;
const TOO_LARGE: i32 = 71;

type Launcher = Box<dyn Fn() -> io::Result<Command> + Send + Sync>;
static LAUNCHER: OnceLock<Launcher> = OnceLock::new();

/// Says how to start a process that calls [`serve`]. Without one, only simple expressions work.
pub fn isolate_in(command: impl Fn() -> io::Result<Command> + Send + Sync + 'static) {
    LAUNCHER.get_or_init(|| Box::new(command));
}

struct Evaluator {
    process: Child,
    requests: BufWriter<ChildStdin>,
    replies: BufReader<ChildStdout>,
}

impl Evaluator {
    fn start() -> io::Result<Self> {
        let mut command = LAUNCHER.get().ok_or(io::ErrorKind::Unsupported)?()?;
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        // After Ctrl-C, the responses in flight are still to be judged.
        let mut process = in_own_group(&mut command).spawn()?;
        let pipes = process.stdin.take().zip(process.stdout.take());
        let (requests, replies) = pipes.expect("both are piped");
        Ok(Self { process, requests: BufWriter::new(requests), replies: BufReader::new(replies) })
    }

    fn ask(&mut self, request: [&[u8]; 3]) -> io::Result<Result<Vec<String>, String>> {
        send(&mut self.requests, &request)?;
        Ok(serde_json::from_slice(&receive(&mut self.replies)?)?)
    }
}

/// Has this thread's evaluator run the expression on an object.
pub(super) fn evaluate(source: &str, wanted: Wanted, input: &[u8]) -> Result<Vec<String>, Error> {
    thread_local!(static EVALUATOR: RefCell<Option<Evaluator>> = RefCell::default());
    let broken = |cause: io::Error| Error(format!("cannot run a process for it: {cause}"));
    let mut is_second_try = false;
    loop {
        let mut evaluator = EVALUATOR.take().map_or_else(Evaluator::start, Ok).map_err(broken)?;
        if let Ok(reply) = evaluator.ask([source.as_bytes(), &[wanted as u8], input]) {
            EVALUATOR.set(Some(evaluator));
            return reply.map_err(Error);
        }
        drop((evaluator.requests, evaluator.replies));
        let status = evaluator.process.wait().map_err(broken)?;
        let what = match status.code() {
            Some(TOO_LONG) => "takes too long".into(),
            Some(TOO_LARGE) => "takes too much memory".into(),
            _ if has_crashed(status) => "recurses too deep, or takes too much memory".into(),
            _ if is_second_try => format!("ended with {status}"),
            // A service manager signals every process of a run that it stops.
            _ => {
                is_second_try = true;
                continue;
            }
        };
        return Err(Error(format!("it {what}")));
    }
}

/// Evaluates what comes on stdin, until that closes.
pub fn serve() -> io::Result<()> {
    static RUNNING: Mutex<Option<Running>> = Mutex::new(None);
    let running = || RUNNING.lock().expect("no holder panics");
    // The limits are kept in here, so that they hold after the run has been killed too.
    let watchdog = thread::Builder::new().spawn(move || {
        loop {
            thread::sleep(CHECK_EVERY);
            let is_idle = running().as_mut().map(Running::check).is_none();
            if is_idle {
                thread::park();
            }
        }
    })?;
    let (mut requests, mut replies) = (io::stdin().lock(), BufWriter::new(io::stdout().lock()));
    let mut compiled = HashMap::new();
    loop {
        let (source, wanted) = (receive(&mut requests)?, receive(&mut requests)?);
        let wanted = if wanted == [Wanted::Truth as u8] { Wanted::Truth } else { Wanted::Values };
        let input = receive(&mut requests)?;
        let expression = compiled
            .entry(source)
            .or_insert_with_key(|source| String::from_utf8_lossy(source).parse::<Expression>());
        *running() = Some(Running::new(input.len()));
        watchdog.thread().unpark();
        let expression = expression.as_ref().map_err(Error::clone);
        let reply = expression.and_then(|it| it.run(parse(&input)?, wanted));
        *running() = None;
        send(&mut replies, &[&serde_json::to_vec(&reply.map_err(|error| error.0))?])?;
    }
}

struct Running {
    input_bytes: usize,
    checked: Instant,
    spent: Duration,
    memory_before: Option<usize>,
}

impl Running {
    fn new(input_bytes: usize) -> Self {
        Self { input_bytes, checked: Instant::now(), spent: Duration::ZERO, memory_before: None }
    }

    fn check(&mut self) {
        self.spent += self.checked.elapsed().min(LONGEST_GAP);
        self.checked = Instant::now();
        if self.spent > TIME + Duration::from_micros(self.input_bytes as u64) {
            process::exit(TOO_LONG);
        }
        if let Some(memory) = memory_in_use()
            && memory.saturating_sub(*self.memory_before.get_or_insert(memory))
                > MEMORY_BYTES + 32 * self.input_bytes
        {
            process::exit(TOO_LARGE);
        }
    }
}

fn send(pipe: &mut impl Write, messages: &[&[u8]]) -> io::Result<()> {
    for message in messages {
        pipe.write_all(&message.len().to_ne_bytes())?;
        pipe.write_all(message)?;
    }
    pipe.flush()
}

fn receive(pipe: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut length = 0_usize.to_ne_bytes();
    pipe.read_exact(&mut length)?;
    let (length, mut message) = (usize::from_ne_bytes(length), Vec::new());
    match pipe.take(length as u64).read_to_end(&mut message)? == length {
        true => Ok(message),
        false => Err(io::ErrorKind::UnexpectedEof.into()),
    }
}
