//! `doggedly batch`: a file of requests in, one result for each out.

mod advice;
mod alarms;
mod args;
mod config;
mod credentials;
pub mod dry_run;
pub mod ending;
mod following;
pub mod halts;
pub mod loading;
pub mod meters;
pub mod output;
pub mod places;
mod requests;
mod watch;
pub mod working;

use std::ffi::OsString;
use std::time::Instant;

use anyhow::{anyhow, bail};
use doggedly_core::{Exchange, Policy, Redactor};
use doggedly_http::batch::{self, Input, LoadError, Masks, SaveDir, Sender, SenderSettings};
use doggedly_http::client::{ClientOptions, Decompress, Variables};
use doggedly_http::input::{Identity, Plan, Reader, Request};
use doggedly_queue::{Control, Location, Options, StoreError};

pub use self::args::{Args, JobArgs, MAX_CONCURRENCY};
use self::ending::Ending;
pub use self::halts::Halted;
use self::loading::Unloaded;
use self::output::Output;
use self::places::Places;
use self::requests::Requests;
use self::working::Working;
use crate::common::progress::say;
use crate::common::{self, exit};

/// Files and sockets that a run needs beside those of its requests in flight.
const SPARE_FILES: u64 = 32;

pub fn run(args: Args, arguments: &[OsString]) -> anyhow::Result<u8> {
    let started = Instant::now();
    let (args, sections) = config::read(args, arguments)?;
    let policy = args.policy.policy()?;
    let judging = args.answers.judging()?;
    let following = args.follow.following();
    let mut variables = Variables::default();
    let hosts = config::hosts(&sections, &policy, &mut variables)?;
    let mut flags = args.requests.flags()?;
    args.credentials.add_to(&mut flags, &mut variables)?;
    flags.id.clone_from(&args.jobs.id);
    flags.save_as.clone_from(&args.answers.save_as);
    let plan = Plan::new(&flags, &mut variables)?;
    refuse_one_key_for_all(&plan, &policy)?;
    let redactor =
        Redactor::new().with_secrets(variables.secrets()).with_headers(plan.fixed_headers());
    let fixed_urls = flags.url.iter().chain(&flags.base_url).map(String::as_str);
    let fixed_urls = fixed_urls.chain(variables.secrets().filter(|it| it.contains("://")));
    let redactor = fixed_urls.fold(redactor, |redactor, url| redactor.with_fixed_path(url));
    let client = ClientOptions {
        tls: args.requests.tls.tls()?,
        connect_timeout: Some(Exchange::connect_timeout(&policy)),
        decompress: match args.answers.save {
            Some(_) => Decompress::ExceptArchives,
            None => Decompress::All,
        },
        ..ClientOptions::default()
    };
    if args.requests.proxies.is_none() {
        // A bad proxy variable must be refused before any file is touched.
        client.build()?;
    }
    let options = working::options(&args.jobs, args.concurrency, &policy)?;
    let options = Options { max_cost: args.answers.max_cost, ..options };
    let places = Places::of(&args.jobs, args.requests.proxies.as_deref())?;
    let explain = |error| explain(error, &args.jobs, &redactor);
    let source = places::open_input(&args.jobs.input)?;
    let input = Reader::new(source, &args.jobs.input, Some(args.jobs.dialect()), &plan)
        .and_then(|reader| loading::input(reader, &args.jobs, &places, &plan, &policy))
        .map_err(|error| explain(error.into()))?;
    let input = Input { following: following.flags(), settings: args.settings(&plan), ..input };
    if args.jobs.dry_run {
        dry_run::run(input, &plan, args.jobs.limit, |line, identity, request, row| {
            dry_run::describe(line, identity, request, &plan.redactor_for(row, &redactor))
        })
        .map_err(explain)?;
        return Ok(exit::DONE);
    }

    let runtime = common::runtime()?;
    let credentials = runtime.block_on(args.credentials.load(&plan, &client.tls))?;
    make_room_for_sockets(&args)?;
    doggedly_os::signals::survive_file_size_limit()?;
    let (options, log) = working::prepare(&args.jobs, options)?;

    let open_pool =
        |path| crate::proxies::open_pool(path, &client, places.state_file(), log.clone());
    let pool = args.requests.proxies.as_deref().map(open_pool).transpose()?;
    let save = args.answers.save.as_deref().map(SaveDir::create).transpose()?;
    let inspector = |owns_nothing| {
        // Files with names of their own replace none.
        let save = save.as_ref().filter(|_| owns_nothing && args.answers.save_as.is_none());
        let guard = save.map(SaveDir::guard).transpose()?;
        Ok(move |_, identity: &Identity, _: &Request, _: &[u8]| {
            guard.as_ref().map_or(Ok(()), |guard| guard(&identity.id))
        })
    };
    let batch = match loading::load(input, &plan, &places, inspector, &args.jobs) {
        Ok(batch) => batch,
        Err(Unloaded::Refused(error)) => return Err(explain(error)),
        Err(Unloaded::Occupied(error)) => return Err(error.into()),
        Err(Unloaded::WriteFailed(error)) => return Ok(Ending::unbegun(&error, &args.jobs)),
    };

    if args.jobs.on_change != Some(batch::Changes::Keep) {
        let redone = batch::redo_outdated(&batch, &plan, &policy, args.jobs.repeats_writes);
        if let redone @ 1.. = redone.map_err(|error| explain(error.into()))? {
            say(&format!(
                "sending {} again, whose file has changed or whose URL was last set by a row that is gone",
                common::words::count(redone, "job")
            ));
        }
    }

    let output = Output::open(&places)?;
    args.follow.allow_pages(&batch)?;
    let control = Control::default();
    let sender = Sender::new(SenderSettings {
        plan: &plan,
        policy: &policy,
        variables: &variables,
        redactor,
        masks: Masks::new(&plan).off_if(args.jobs.no_mask),
        client,
        proxies: pool.clone().map(|pool| (pool, control.clone())),
        salt: batch.salt()?,
        judging: &judging,
        credentials: &credentials,
        hosts: &hosts,
        following: &following,
        save,
        max_body: args.answers.max_body.map(|size| size.as_u64()),
        log: log.clone(),
    })?;
    let accepted = sender.accept_kept(&batch);
    let requests = Requests { sender: &sender, plan: &plan, args: &args };
    let mut ending = Ending::new(batch.counts()?, pool);
    if let Ok(accepted @ 1..) = accepted {
        ending.accepted = accepted;
        let accepted = common::words::count(accepted, "rejected response");
        say(&format!("the rules now accept {accepted}, with no new request"));
    }
    ending.note(accepted.map(drop));
    let working = Working {
        args: &args.jobs,
        places: &places,
        batch: &batch,
        control: &control,
        log: log.as_ref(),
    };
    let worked = working.run(&requests, options, output, &runtime, &mut ending)?;
    // A name lookup that is stuck must not hold up the exit.
    runtime.shutdown_background();
    let mut saved_whole = true;
    // Other workers may have saved theirs on other machines.
    if let Some(directory) =
        args.answers.save.as_ref().filter(|_| worked && places.state_file().is_some())
    {
        ending.note(output::check_saved(&batch, directory).map(|whole| saved_whole = whole));
    }
    if let files @ 1.. = sender.private_files() {
        say(&format!(
            "a credential stays in {} that a mask might damage, readable only by you",
            common::words::count(files, "saved file")
        ));
    }
    if let Some(error) = credentials.token.as_ref().and_then(|token| token.error()) {
        say(&error.to_string());
    }
    if let Some(why) = sender.broken_expression().filter(|_| places.state != Location::Temporary) {
        say(&format!(
            "{why}\n  the response is kept: mend the expression and run again, with no need to retry the job"
        ));
    }
    let status = ending.conclude(&batch, &requests, &args.jobs, &places, started.elapsed());
    Ok(if status == exit::DONE && !saved_whole { exit::FAILED } else { status })
}

/// Puts the input's name before what is wrong with it.
pub fn explain(error: LoadError, args: &JobArgs, redactor: &Redactor) -> anyhow::Error {
    match error {
        LoadError::Input(_)
        | LoadError::Lines(_)
        | LoadError::Empty
        | LoadError::TwinsChanged { .. }
        | LoadError::Store(
            StoreError::Duplicate { .. } | StoreError::Conflict { .. } | StoreError::BadJob(_),
        ) => {
            anyhow!("{}: {}", places::input_name(&args.input), redactor.text(&error.to_string()))
        }
        other => other.into(),
    }
}

/// The server would answer every job with the outcome of the first.
fn refuse_one_key_for_all(plan: &Plan, policy: &Policy) -> anyhow::Result<()> {
    let name = policy.idempotency_header().unwrap_or("Idempotency-Key");
    if plan.fixed_headers().contains_key(name) {
        bail!(
            "-H: every job would have the same {name}; put a {{column}} in it, or give only --idempotency-header {name} for a key per job"
        );
    }
    Ok(())
}

/// Raises the limit on open files as far as it goes. Running out would look like a fault of the host's.
fn make_room_for_sockets(args: &Args) -> anyhow::Result<()> {
    let limit = doggedly_os::process::raise_file_limit()?;
    // Its socket, and a file for its body: the saved one, a temporary one, or both.
    let per_request =
        if args.answers.save.is_some() && !args.answers.expect.is_empty() { 3 } else { 2 };
    let most = limit.saturating_sub(SPARE_FILES) / per_request;
    if u64::from(args.concurrency) > most {
        bail!(
            "this process may open only {limit} files; give -c {most} or less, or raise `ulimit -n`"
        );
    }
    Ok(())
}
