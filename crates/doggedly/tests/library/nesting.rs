use std::future::pending;
use std::io::{self, ErrorKind};

use doggedly::testing::no_wait;
use doggedly::{Reason, Upstream, remaining};
use futures_util::future::try_join_all;
use tokio::time::Instant;

use crate::support::{Counter, brisk, exact, ms, reset, secs};

#[test]
fn tries_do_not_multiply_even_if_the_inner_error_is_unwrapped() {
    no_wait(|| {
        let (policy, work) = (exact(), Counter::default());
        let inner = || policy.retry(|| work.never()).call();
        assert_eq!(policy.retry(inner).call().unwrap_err().reason(), Reason::Attempts);
        assert_eq!(work.count(), 4);
        policy.retry(|| inner().map_err(doggedly::Error::into_inner)).call().unwrap_err();
        assert_eq!(work.count(), 8);
    });
}

#[test]
fn tries_do_not_multiply_across_threads() {
    let inner = || -> anyhow::Result<()> { Ok(brisk().retry(reset).call()?) };
    let error = brisk().retry(|| std::thread::spawn(inner).join().unwrap()).call().unwrap_err();
    assert_eq!((error.reason(), error.attempts()), (Reason::Attempts, 1));
}

#[test]
fn a_later_failure_of_another_kind_is_still_retried() {
    let policy = exact();
    let work = || {
        let _optional = policy.retry(reset::<()>).call();
        Err::<(), io::Error>(ErrorKind::TimedOut.into())
    };
    assert_eq!(no_wait(|| policy.retry(work).call()).unwrap_err().attempts(), 4);
}

#[test]
fn an_outer_rule_may_ask_for_more_tries_but_not_for_unsafe_ones() {
    no_wait(|| {
        let (outer, work) = (exact().attempts(2), Counter::default());
        outer.retry(|| exact().retry(|| work.never()).call()).when(|_| true).call().unwrap_err();
        assert_eq!(work.count(), 8);
        let once = || exact().idempotent(false).retry(|| work.never()).call().map_err(|_| "mapped");
        assert_eq!(outer.retry(once).when(|_| true).call().unwrap_err().reason(), Reason::Unsafe);
        assert_eq!(work.count(), 9);
    });
}

#[test]
fn an_outer_deadline_binds_the_inner_policy() {
    no_wait(|| {
        let work = Counter::default();
        let inner = || {
            assert!(remaining().unwrap() <= secs(500));
            exact()
                .wait(secs(100))
                .max_wait(secs(900))
                .deadline(secs(9000))
                .retry(|| work.never())
                .call()
        };
        exact().attempts(1).deadline(secs(500)).retry(inner).call().unwrap_err();
        assert_eq!((work.count(), remaining()), (3, None));
    });
}

#[tokio::test(start_paused = true)]
async fn an_outer_attempt_timeout_retries_what_it_cut() {
    let (outer, inner, start) =
        (exact().attempts(2).attempt_timeout(secs(10)), exact(), Instant::now());
    let hang = || inner.retry(pending::<io::Result<()>>).into_future();
    assert_eq!(outer.retry(hang).await.unwrap_err().attempts(), 2);
    assert_eq!(start.elapsed().as_secs(), 21);
}

#[tokio::test(start_paused = true)]
async fn unsafe_work_that_is_cut_from_outside_is_not_repeated() {
    let (outer, once) = (exact(), exact().idempotent(false));
    let cut = || tokio::time::timeout(secs(1), once.retry(pending::<io::Result<()>>));
    let error = outer.retry(cut).await.unwrap_err();
    assert_eq!((error.reason(), error.attempts()), (Reason::Unsafe, 1));
}

#[tokio::test(start_paused = true)]
async fn calls_side_by_side_keep_their_deadlines_apart() {
    let (hurried, patient) = (exact().deadline(secs(1)), exact());
    let work = Counter::default();
    let hang = hurried.retry(pending::<io::Result<()>>).into_future();
    let (cut, done) = tokio::join!(hang, patient.retry(|| async { work.after(3) }).into_future());
    assert_eq!((cut.unwrap_err().reason(), done.unwrap()), (Reason::Deadline, 4));
}

#[test]
fn an_inner_call_that_is_not_idempotent_binds_an_outer_one_that_is() {
    let (outer, once) = (exact().idempotent(true), exact().idempotent(false));
    let work = || {
        once.retry(|| Ok::<_, io::Error>(())).call().unwrap();
        reset::<()>()
    };
    let error = no_wait(|| outer.retry(work).call()).unwrap_err();
    assert_eq!((error.reason(), error.attempts()), (Reason::Unsafe, 1));
}

#[tokio::test(start_paused = true)]
async fn inner_calls_share_the_slot_of_their_attempt_and_keep_to_the_cap() {
    // Each of the outer calls makes six inner ones at once, which take a second each.
    for (slots, outer_calls, seconds) in [(1, 1, 6), (2, 2, 6), (3, 1, 2), (2, 4, 12)] {
        let api = Upstream::builder("api").concurrency(slots).build().unwrap();
        let (policy, start) = (exact().deadline(secs(100)), Instant::now());
        let slow = || async {
            tokio::time::sleep(secs(1)).await;
            Ok::<_, io::Error>(())
        };
        let inner = |_| policy.retry(slow).upstream(&api).into_future();
        let fan_out = || async {
            tokio::task::yield_now().await;
            try_join_all((0..6).map(inner)).await
        };
        let outer = |_| policy.retry(fan_out).upstream(&api).into_future();
        try_join_all((0..outer_calls).map(outer)).await.unwrap();
        assert_eq!(start.elapsed().as_secs(), seconds, "{slots} slots, {outer_calls} calls");
    }
}

#[tokio::test(start_paused = true)]
async fn a_wait_that_an_inner_call_was_asked_for_outlasts_a_timeout_and_holds_a_hedge_back() {
    let (policy, hedge) = (exact(), doggedly::Hedge::after(ms(200)));
    for is_hedged in [false, true] {
        let (start, times) = (tokio::time::Instant::now(), std::cell::RefCell::new(Vec::new()));
        let request = || async {
            times.borrow_mut().push(start.elapsed());
            if times.borrow().len() > 1 { Ok(()) } else { Err("busy") }
        };
        let busy = |_: &&str| Some(doggedly::Failure::status(503).with_retry_after(secs(8)));
        let limit = if is_hedged { secs(60) } else { secs(2) };
        let attempt = || tokio::time::timeout(limit, policy.retry(request).classify(busy));
        let call = policy.retry(attempt);
        let call = if is_hedged { call.hedge(&hedge) } else { call };
        call.await.unwrap().unwrap();
        let [_, second] = times.take()[..] else { panic!("it takes two requests") };
        assert!((secs(8)..secs(12)).contains(&second), "{second:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn one_that_is_over_holds_nothing_back() {
    let (policy, inner, outer) = (exact(), Counter::default(), Counter::default());
    let start = tokio::time::Instant::now();
    let busy = |_: &std::io::Error| Some(doggedly::Failure::status(503).with_retry_after(secs(8)));
    let attempt = || async {
        policy.retry(|| async { inner.after(1) }).classify(busy).await.unwrap();
        outer.after(1)
    };
    policy.retry(attempt).await.unwrap();
    assert!((secs(9)..secs(11)).contains(&start.elapsed()));
}
