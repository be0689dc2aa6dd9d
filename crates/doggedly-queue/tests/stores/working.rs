use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bytes::Bytes;
use doggedly_core::{Failure, Kind, Sent, Work};
use doggedly_queue::scheduler::{HaltCause, Trouble};
use doggedly_queue::{Attempt, Control, Filter, Handler, Job, Options, Order, Outcome, StoreError};

use crate::support::*;

on_both_stores!(
    every_job_ends_done_or_failed_and_is_counted,
    the_sink_gets_the_results_in_their_stored_order,
    results_of_mixed_sizes_are_stored_whole,
    a_failed_sink_stops_the_run_and_loses_nothing,
    a_fatal_outcome_stops_the_run,
    a_try_that_died_counts_and_only_a_safe_one_is_repeated,
    a_job_that_always_kills_its_worker_runs_out_of_attempts,
    a_key_protects_only_a_try_that_carried_it,
    a_graceful_stop_leaves_no_try_in_doubt,
    a_dropped_future_is_as_safe_as_a_crash,
    an_unsent_try_spends_nothing,
    a_hop_is_repeated_alone_even_after_a_restart,
    a_record_of_writes_follows_its_job_to_any_worker,
    a_wait_outlasts_a_restart,
    a_pause_outlasts_a_restart,
    a_pause_that_begins_while_an_attempt_is_written_ahead_holds_it,
    a_paused_account_holds_up_no_other_that_lies_far_behind_it,
    a_learned_rate_outlasts_a_restart,
    an_endless_wait_saturates_and_the_job_stays_pending,
    a_limit_works_the_first_jobs_to_their_end,
    a_halted_lane_keeps_its_jobs_for_the_next_run,
    a_run_of_bad_jobs_is_no_outage,
    thousands_of_lanes_are_all_found,
    large_payloads_are_claimed_a_few_at_a_time,
    any_series_of_deaths_loses_and_repeats_nothing,
);

fn number(id: &str) -> usize {
    id.trim_start_matches(|c: char| !c.is_ascii_digit()).parse().unwrap()
}

fn every_job_ends_done_or_failed_and_is_counted(store: TestStore) {
    let batch = store.loaded(numbered("job", 1000));
    let handler = script(|try_| match (number(try_.job.id()) % 50, try_.number) {
        (0, _) => status(404),
        (1, _) => status(500),
        (2, 1) => status(503),
        (3, 1) => failure(Failure::of(Kind::Connection).with_sent(Sent::No)),
        _ => done(try_),
    });
    let report = handler.finish(&batch, options(16, &[]));
    let counts = &report.counts;
    assert_eq!(
        (counts.first_try, counts.recovered, counts.failed, counts.pending),
        (920, 40, 40, 0)
    );
    assert_eq!(counts.requests as usize, handler.tried().len() - 20);
    let kinds = [("bad_request", 20), ("connection", 20), ("server", 100)];
    assert_eq!(counts.kinds, kinds.map(|(kind, tries)| (kind.into(), tries)).into());
    assert_eq!(failed(&batch)[..2], ["job0 permanent 1", "job1 attempts 4"]);
    assert_eq!(&store.inspect().counts().unwrap(), counts);
}

fn the_sink_gets_the_results_in_their_stored_order(store: TestStore) {
    let (batch, sunk) = (store.loaded(numbered("job", 500)), Arc::new(Mutex::new(Vec::new())));
    let kept = sunk.clone();
    let sink = Box::new(move |results: &[Bytes]| {
        kept.lock().unwrap().extend(results.iter().map(|r| String::from_utf8(r.to_vec()).unwrap()));
        Ok(())
    });
    let flaky = script(|try_| {
        if (number(try_.job.id()) % 9, try_.number) == (0, 1) { status(503) } else { done(try_) }
    });
    let report = flaky.finish(&batch, Options { sink: Some(sink), ..options(8, &[]) });
    let stored: Vec<_> =
        results(&batch, Order::Finished { skip: 123 }).into_iter().map(|r| r.1).collect();
    let sunk = sunk.lock().unwrap();
    assert_eq!(stored, sunk[123..]);
    assert_eq!(report.counts.result_bytes as usize, sunk.concat().len());
}

fn results_of_mixed_sizes_are_stored_whole(store: TestStore) {
    let rows = numbered("job", 150);
    let result = |id: &str| id.repeat([1, 700, 9000, 3, 40_000][number(id) % 5]);
    let handler = script(|attempt| {
        Some(Outcome::Done { result: result(attempt.job.id()).into(), hints: Default::default() })
    });
    let batch = store.loaded(&rows);
    handler.finish(&batch, options(11, &[]));
    let expected: Vec<_> = rows.iter().map(|id| (id.clone(), result(id))).collect();
    assert!(results(&batch, Order::Input) == expected);
}

fn a_failed_sink_stops_the_run_and_loses_nothing(store: TestStore) {
    let (batch, handler) = (store.loaded(numbered("post", 2000)), always_done());
    let sink = Box::new(|_: &[Bytes]| Err(io::ErrorKind::StorageFull.into()));
    let error = block_on(batch.work(
        &handler,
        Options { sink: Some(sink), ..options(4, &[]) },
        &Control::default(),
    ));
    assert!(matches!(error, Err(StoreError::Output(_))));
    assert!(handler.tried().len() <= 12, "{} tries", handler.tried().len());
    assert_eq!(handler.finish(&batch, options(64, &[])).counts.done, 2000);
    assert_eq!(handler.tried().len(), 2000);
}

fn a_fatal_outcome_stops_the_run(store: TestStore) {
    let batch = store.loaded(["post", "next"]);
    let full = script(|_| Some(Outcome::Fatal(io::Error::other("no room"))));
    let error = block_on(batch.work(&full, options(1, &[]), &Control::default())).unwrap_err();
    assert_eq!((error.to_string(), full.tried()), ("no room".into(), vec!["post".into()]));
    always_done().finish(&batch, options(1, &[]));
    assert_eq!(
        (failed(&batch), done_ids(&batch)),
        (vec!["post unsafe 1".into()], vec!["next".into()])
    );
}

fn a_try_that_died_counts_and_only_a_safe_one_is_repeated(store: TestStore) {
    script(|_| None).die_after(2, &store.loaded(["get", "post", "post-fetched"]), options(2, &[]));
    let (batch, next) = (store.open(), always_done());
    let counts = next.finish(&batch, options(2, &[])).counts;
    assert_eq!(sorted(next.tried()), ["get", "post-fetched"]);
    assert_eq!(failed(&batch), ["post unsafe 1"]);
    assert_eq!((counts.requests, counts.first_try, counts.recovered), (4, 1, 1));
}

fn a_job_that_always_kills_its_worker_runs_out_of_attempts(store: TestStore) {
    let batch = store.loaded(["poison"]);
    for _ in 0..3 {
        script(|_| None).die_after(1, &batch, options(1, &[("attempts", "3")]));
    }
    let last = always_done();
    last.finish(&batch, options(1, &[("attempts", "3")]));
    assert_eq!((last.tried().len(), failed(&batch)), (0, vec!["poison attempts 3".into()]));
}

fn a_key_protects_only_a_try_that_carried_it(store: TestStore) {
    let batch = store.loaded(["post-bare", "post-keyed;keyed"]);
    script(|_| None).die_after(2, &batch, options(2, &[]));
    load(&batch, ["post-bare;keyed", "post-keyed;keyed"]).unwrap();
    always_done().finish(&batch, options(2, &[]));
    assert_eq!(
        (failed(&batch), done_ids(&batch)),
        (vec!["post-bare unsafe 1".into()], vec!["post-keyed".into()])
    );
}

fn a_graceful_stop_leaves_no_try_in_doubt(store: TestStore) {
    let (batch, control, tries) =
        (store.loaded(numbered("post", 1000)), Control::default(), AtomicUsize::new(0));
    let handler = script(|try_| {
        if tries.fetch_add(1, Relaxed) == 300 {
            control.stop();
        }
        done(try_)
    });
    let report = block_on(batch.work(&handler, options(16, &[]), &control)).unwrap();
    assert!(report.stopped && (301..=316).contains(&report.counts.done), "{report:?}");
    assert_eq!(report.counts.requests, report.counts.done);
    let counts = handler.finish(&batch, options(16, &[])).counts;
    assert_eq!((counts.first_try, counts.requests, handler.tried().len()), (1000, 1000, 1000));
}

fn a_dropped_future_is_as_safe_as_a_crash(store: TestStore) {
    let (batch, stuck, control) =
        (store.loaded(["post", "next"]), script(|_| None), Control::default());
    block_on(async {
        tokio::select! {
            _ = batch.work(&stuck, options(1, &[]), &control) => panic!("it cannot finish"),
            () = until(|| stuck.tried().len() == 1) => {}
        }
    });
    always_done().finish(&batch, options(1, &[]));
    assert_eq!(
        (failed(&batch), done_ids(&batch)),
        (vec!["post unsafe 1".into()], vec!["next".into()])
    );
}

fn an_unsent_try_spends_nothing(store: TestStore) {
    let (batch, tries) = (store.loaded(["post"]), AtomicUsize::new(0));
    let handler =
        script(
            |try_| if tries.fetch_add(1, Relaxed) < 9 { Some(Outcome::Unsent) } else { done(try_) },
        );
    let counts = handler.finish(&batch, options(1, &[("attempts", "1")])).counts;
    assert_eq!((counts.first_try, counts.requests), (1, 1));
}

fn a_hop_is_repeated_alone_even_after_a_restart(store: TestStore) {
    let batch = store.loaded(["post-far", "post-near", "get-far"]);
    script(|try_| match try_.job.resume() {
        None => moved(if try_.job.id().ends_with("far") { "elsewhere" } else { "main" }),
        Some(_) => None,
    })
    .die_after(6, &batch, options(64, &[]));

    let hops_only = script(|try_| {
        assert_eq!((&try_.job.resume().unwrap()[..], try_.number), (&b"hop"[..], 2));
        status(404)
    });
    assert_eq!(hops_only.finish(&batch, options(64, &[])).counts.requests, 9);

    // From the failure queue a GET starts again at its beginning, and a POST must not.
    assert_eq!(batch.retry(&Filter::default()).unwrap().retried, 3);
    let last = script(|try_| {
        assert_eq!(try_.job.resume().is_some(), try_.job.id().starts_with("post"));
        done(try_)
    });
    let counts = last.finish(&batch, options(64, &[])).counts;
    assert_eq!((counts.done, counts.redirected), (3, 2));
}

fn a_record_of_writes_follows_its_job_to_any_worker(store: TestStore) {
    let seen = Mutex::new(Vec::new());
    let failed = |status, writes: Option<&'static [u8]>| {
        let (failure, writes) = (Failure::status(status), writes.map(Bytes::from_static));
        Some(Outcome::Failed { failure, details: Default::default(), resume: None, writes })
    };
    let handler = script(|attempt| {
        let mut seen = seen.lock().unwrap();
        seen.push(attempt.writes.as_deref().map(<[u8]>::to_vec));
        match seen.len() {
            1 => failed(500, Some(b"\0first")),
            2 => failed(500, None),
            3 => None,
            4 => failed(500, Some(b"second")),
            5 => failed(500, Some(b"")),
            _ => done(attempt),
        }
    });
    // In memory, past a worker's death, and through the failure queue.
    handler.die_after(3, &store.loaded(["post;keyed"]), options(1, &[]));
    let batch = store.open();
    assert_eq!(handler.finish(&batch, options(1, &[])).counts.failed, 1);
    batch.retry(&Filter::default()).unwrap();
    assert_eq!(handler.finish(&batch, options(1, &[])).counts.done, 1);
    let (first, second) = (Some(b"\0first".to_vec()), Some(b"second".to_vec()));
    assert_eq!(*seen.lock().unwrap(), [None, first.clone(), first.clone(), first, second, None]);
}

/// Stops once the first try has been judged, and says when that try began.
fn fail_once_and_stop(store: &TestStore, rows: &[&str], status: u16) -> Instant {
    let control = Control::default();
    let handler = script(|_| {
        control.stop();
        retry_after(status, Duration::from_millis(700))
    });
    block_on(store.loaded(rows).work(&handler, options(1, &[]), &control)).unwrap();
    handler.times()[0]
}

fn a_wait_outlasts_a_restart(store: TestStore) {
    let (failed_at, next) = (fail_once_and_stop(&store, &["job"], 503), always_done());
    assert_eq!(next.finish(&store.open(), options(1, &[])).counts.recovered, 1);
    assert!(next.times()[0] - failed_at >= Duration::from_millis(700));
}

fn a_pause_outlasts_a_restart(store: TestStore) {
    let (paused_at, next) = (fail_once_and_stop(&store, &["first", "second"], 429), always_done());
    assert_eq!(next.finish(&store.open(), options(2, &[])).counts.done, 2);
    assert!(next.times()[0] - paused_at >= Duration::from_millis(700));
}

fn a_pause_that_begins_while_an_attempt_is_written_ahead_holds_it(store: TestStore) {
    /// `first` is refused just after `third` has got ready, so while that is being written ahead.
    #[derive(Default)]
    struct Racing {
        third_is_ready: tokio::sync::Notify,
        times: Mutex<Vec<Instant>>,
    }
    impl Handler for Racing {
        type Ready = ();
        type Note = ();

        fn work(&self, _: &Job) -> Work {
            Work::request("GET")
        }

        async fn ready(&self, job: &Job) -> Option<()> {
            if job.id() == "third" {
                self.third_is_ready.notify_one();
            }
            Some(())
        }

        async fn run(&self, attempt: Attempt, (): ()) -> (Outcome, ()) {
            // The refusal spends no attempt, so the number does not tell the two runs apart.
            let was_refused = !self.times.lock().unwrap().is_empty();
            let outcome = match (attempt.job.id(), was_refused) {
                ("first", false) => {
                    self.third_is_ready.notified().await;
                    retry_after(429, Duration::from_millis(700))
                }
                ("third", _) => done(&attempt),
                _ => return (done(&attempt).unwrap(), ()),
            };
            self.times.lock().unwrap().push(Instant::now());
            (outcome.unwrap(), ())
        }
    }
    let (batch, handler) = (store.loaded(["first", "second", "third"]), Racing::default());
    let mut options = Options { may_block: true, ..options(2, &[]) };
    options.limits.hold_back = false;
    let counts = block_on(batch.work(&handler, options, &Control::default())).unwrap().counts;
    let times = handler.times.lock().unwrap();
    assert!(times[1] - times[0] >= Duration::from_millis(700));
    assert_eq!((counts.first_try, counts.recovered, counts.requests), (3, 0, 4));
}

fn a_paused_account_holds_up_no_other_that_lies_far_behind_it(store: TestStore) {
    let rows = [numbered("other-", 1), numbered("job", 20_000), numbered("other", 6_000)].concat();
    let batch = store.loaded(&rows);
    let first = script(|try_| match try_.job.id().starts_with("other") {
        true => done(try_),
        false => retry_after(429, Duration::from_secs(3000)),
    });
    first.die_after(4_000, &batch, options(16, &[("max_retry_after", "1h")]));
    let done = done_ids(&batch);
    assert!(done.len() > 3_000 && done.iter().all(|id| id.starts_with("other")));
    assert!(first.tries_by_id().values().all(|tries| *tries == 1));
    assert_eq!(batch.counts().unwrap().pending as usize, rows.len() - done.len());
}

fn a_learned_rate_outlasts_a_restart(store: TestStore) {
    let (batch, next_free) = (store.loaded(numbered("job", 2000)), Mutex::new(Instant::now()));
    let twenty_a_second = script(|try_| {
        let (mut next_free, now) = (next_free.lock().unwrap(), Instant::now());
        if *next_free > now + Duration::from_millis(100) {
            return status(429);
        }
        *next_free = now.max(*next_free) + Duration::from_millis(50);
        done(try_)
    });
    let some = |jobs| Options { limit: Some(jobs), ..options(8, &[("attempts", "unlimited")]) };
    twenty_a_second.finish(&batch, some(60));

    // Unpaced, these would take a few milliseconds.
    let (unlimited, began) = (always_done(), Instant::now());
    unlimited.finish(&batch, some(16));
    assert!(unlimited.times()[15] - began > Duration::from_millis(300));
}

fn an_endless_wait_saturates_and_the_job_stays_pending(store: TestStore) {
    let (batch, handler) = (store.loaded(["job"]), script(|_| status(503)));
    let for_ever = [("wait", "1e18"), ("max_wait", "1e18")];
    for _ in 0..2 {
        let control = Control::default();
        let stop = async {
            until(|| control.status().counts.kinds.contains_key("server")).await;
            tokio::time::sleep(Duration::from_millis(200)).await;
            control.stop();
        };
        let (report, ()) = block_on(async {
            tokio::join!(batch.work(&handler, options(1, &for_ever), &control), stop)
        });
        assert_eq!((report.unwrap().counts.pending, handler.tried().len()), (1, 1));
    }
}

fn a_limit_works_the_first_jobs_to_their_end(store: TestStore) {
    let batch = store.loaded(numbered("job", 3000));
    let handler = script(|try_| match (try_.job.id(), try_.number, try_.job.resume()) {
        ("job1", 1, _) => status(503),
        ("job2", _, None) => moved("elsewhere"),
        _ => done(try_),
    });
    let counts = handler.finish(&batch, Options { limit: Some(50), ..options(8, &[]) }).counts;
    assert_eq!((done_ids(&batch), counts.pending), (numbered("job", 50), 2950));
}

fn a_halted_lane_keeps_its_jobs_for_the_next_run(store: TestStore) {
    let batch = store.loaded([numbered("locked/job", 2000), numbered("open/job", 200)].concat());
    let no_token =
        script(|try_| if try_.job.id().starts_with("locked") { status(401) } else { done(try_) });
    let report = no_token.finish(&batch, options(16, &[]));
    let [(lane, halt)] = &report.halts[..] else { panic!("{report:?}") };
    assert!(lane == "locked" && matches!(halt.cause, HaltCause::FailingJobs { .. }), "{report:?}");
    assert!(report.counts.done == 200 && report.counts.pending >= 1900, "{report:?}");

    let report = always_done().finish(&batch, options(16, &[]));
    assert_eq!((report.counts.done, report.counts.failed, report.halts.len()), (2200, 0, 0));
}

fn a_run_of_bad_jobs_is_no_outage(store: TestStore) {
    let batch = store.loaded(numbered("job", 4000));
    let handler =
        script(
            |try_| {
                if (100..200).contains(&number(try_.job.id())) { status(400) } else { done(try_) }
            },
        );
    let report = handler.finish(&batch, options(16, &[]));
    assert_eq!((report.counts.done, report.counts.failed, report.halts.len()), (3900, 100, 0));
    assert_eq!(handler.tried().len(), 4000);
}

fn thousands_of_lanes_are_all_found(store: TestStore) {
    let rows: Vec<_> = (0..10_000).map(|n| format!("host{}/job{n}", n % 5000)).collect();
    let (batch, handler) = (store.loaded(&rows), always_done());
    handler.finish(&batch, options(64, &[]));
    assert_eq!((handler.tried().len(), done_ids(&batch)), (10_000, rows));
}

fn large_payloads_are_claimed_a_few_at_a_time(store: TestStore) {
    let rows: Vec<_> = (0..24).map(|n| format!("job{n};{}", "x".repeat(1 << 20))).collect();
    let batch = store.loaded(&rows);
    // Later than any first try, so that more jobs wait than fit in memory.
    let flaky =
        script(|try_| if try_.number == 1 { failure(Failure::unmet()) } else { done(try_) });
    assert_eq!(flaky.finish(&batch, options(4, &[("wait", "1s")])).counts.recovered, 24);
    assert!(results(&batch, Order::Input).into_iter().map(|(_, result)| result).eq(rows));
}

fn any_series_of_deaths_loses_and_repeats_nothing(store: TestStore) {
    let rows: Vec<_> =
        (0..1500).map(|n| format!("h{}/{}{n}", n % 3, ["get", "post"][n % 2])).collect();
    let (batch, rng) = (store.loaded(&rows), Mutex::new(fastrand::Rng::with_seed(5)));
    let control = Mutex::new(Control::default());
    let handler = script(|try_| match rng.lock().unwrap().u8(..100) {
        0 => {
            control.lock().unwrap().abort();
            None
        }
        1..10 => status(500),
        _ => done(try_),
    });
    let counts = loop {
        let this_run = Control::default();
        *control.lock().unwrap() = this_run.clone();
        let mut options = options(8, &[("attempts", "2")]);
        options.limits.trouble = Trouble::KeepGoing;
        let report = block_on(batch.work(&handler, options, &this_run)).unwrap();
        if !report.stopped {
            break report.counts;
        }
    };
    let failed_ids = failures(&batch, &Filter::default()).into_iter().map(|job| job.id);
    assert_eq!(sorted(done_ids(&batch).into_iter().chain(failed_ids).collect()), sorted(rows));
    assert_eq!((counts.pending, counts.requests as usize), (0, handler.tried().len()));
    for (id, tries) in handler.tries_by_id() {
        assert!(tries <= if id.contains("post") { 1 } else { 2 }, "{id} had {tries} tries");
    }
}
