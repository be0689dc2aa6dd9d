use std::cell::Cell;
use std::future::pending;
use std::io;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use doggedly::{Again, Circuit, Kind, Origins, Reason, Upstream};
use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout};

use crate::support::{Counter, exact, ms, secs};

#[tokio::test(start_paused = true)]
async fn a_rate_is_held_and_reached() {
    let (policy, api) = (exact(), Upstream::builder("api").rate("10/s").build().unwrap());
    let call =
        |_| policy.retry(|| async { Ok::<_, ()>(Instant::now()) }).upstream(&api).into_future();
    let mut sent: Vec<_> = join_all((0..51).map(call)).await.into_iter().flatten().collect();
    sent.sort();
    assert!(sent.windows(12).all(|window| window[11] - window[0] > secs(1)));
    assert!(sent[50] - sent[0] < ms(5100));
}

#[tokio::test(start_paused = true)]
async fn the_breaker_opens_and_a_cancelled_probe_frees_the_next() {
    let (policy, api, work) = (exact().attempts(1), Upstream::new("api"), Counter::default());
    for _ in 0..100 {
        policy.retry(|| async { work.never() }).upstream(&api).await.unwrap_err();
    }
    assert_eq!(work.count(), 20);
    sleep(secs(60)).await;
    timeout(ms(1), policy.retry(pending::<io::Result<()>>).upstream(&api)).await.unwrap_err();
    assert!(policy.retry(|| async { work.after(0) }).upstream(&api).await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn an_upstream_that_has_long_been_healthy_is_still_paced_and_watched() {
    let (policy, api) = (exact(), Upstream::builder("api").rate("10/s").build().unwrap());
    let start = Instant::now();
    for _ in 0..=1000 {
        policy.retry(|| async { Ok::<_, ()>(()) }).upstream(&api).await.unwrap();
    }
    assert_eq!(start.elapsed().as_secs(), 100);

    sleep(secs(1)).await;
    let throttled = || async { Err::<(), _>(Again::new(Kind::Throttled).after(secs(600))) };
    assert_eq!(policy.retry(throttled).upstream(&api).await.unwrap_err().attempts(), 1);
    let paused = policy.retry(|| async { Ok::<_, ()>(()) }).upstream(&api).await.unwrap_err();
    assert_eq!((paused.reason(), paused.attempts()), (Reason::RetryAfterTooLong, 0));
}

#[test]
fn a_breaker_opened_by_hand_refuses_and_falls_back() {
    let (policy, api) = (exact(), Upstream::new("api"));
    let call = || policy.retry(|| Ok::<_, io::Error>("live")).upstream(&api);
    api.open();
    let error = call().call().unwrap_err();
    assert_eq!((error.reason(), error.attempts(), error.kind()), (Reason::CircuitOpen, 0, None));
    assert_eq!(call().fallback(|_| "cached").call().unwrap(), "cached");
    api.close();
    assert_eq!((call().call().unwrap(), api.circuit()), ("live", Circuit::Closed));
}

#[tokio::test(start_paused = true)]
async fn concurrency_is_capped_for_tasks_and_a_wait_for_it_ends_at_the_deadline() {
    let (policy, api) =
        (exact().deadline(ms(2500)), Upstream::builder("api").concurrency(2).build().unwrap());
    let (now, most) = (Cell::new(0), Cell::new(0));
    let work = || async {
        most.set(most.get().max(now.replace(now.get() + 1) + 1));
        sleep(secs(1)).await;
        now.set(now.get() - 1);
        Ok::<_, ()>(())
    };
    let ends = join_all((0..10).map(|_| policy.retry(work).upstream(&api).into_future())).await;
    assert_eq!((most.get(), ends.iter().flatten().count()), (2, 4));
}

#[test]
fn concurrency_is_capped_for_threads() {
    let (policy, api) = (exact(), Upstream::builder("api").concurrency(2).build().unwrap());
    let in_flight = AtomicU32::new(0);
    let work = || {
        assert!(in_flight.fetch_add(1, SeqCst) < 2);
        std::thread::yield_now();
        Ok::<_, ()>(in_flight.fetch_sub(1, SeqCst))
    };
    std::thread::scope(|threads| {
        for _ in 0..6 {
            threads.spawn(|| {
                (0..200).for_each(|_| _ = policy.retry(work).upstream(&api).call().unwrap())
            });
        }
    });
}

#[test]
fn senseless_settings_are_refused_by_name() {
    let message = |builder: doggedly::UpstreamBuilder| builder.build().unwrap_err().to_string();
    assert!(message(Upstream::builder("api").rate("fast")).starts_with("upstream api: rate: "));
    assert!(
        message(Upstream::builder("api").concurrency(0)).starts_with("upstream api: concurrency: ")
    );
}

#[test]
fn origins_in_use_are_remembered_and_others_forgotten() {
    let origins = Origins::<Upstream>::default();
    origins.get("busy").open();
    origins.get("idle").open();
    for host in 0..5000 {
        origins.get(&host.to_string());
        origins.get("busy");
    }
    assert_ne!(origins.get("busy").circuit(), Circuit::Closed);
    assert_eq!(origins.get("idle").circuit(), Circuit::Closed);
}

#[tokio::test]
async fn a_success_through_every_guard_allocates_nothing() {
    let (policy, api) = (
        exact().deadline(secs(60)),
        Upstream::builder("api").rate("1000000000/s").build().unwrap(),
    );
    let calls = || {
        policy.retry(|| Ok::<_, io::Error>(1)).upstream(&api).when(|_| true).call().unwrap();
        let mut polled = false;
        let slow = move |_: &mut std::task::Context<'_>| match std::mem::replace(&mut polled, true)
        {
            true => std::task::Poll::Ready(Ok::<_, io::Error>(1)),
            false => std::task::Poll::Pending,
        };
        let mut call = std::pin::pin!(
            policy.retry(|| std::future::poll_fn(slow)).upstream(&api).into_future()
        );
        let mut context = std::task::Context::from_waker(std::task::Waker::noop());
        assert!(call.as_mut().poll(&mut context).is_pending());
        assert!(call.poll(&mut context).is_ready());
    };
    calls();
    assert_eq!(allocation_counter::measure(|| (0..20).for_each(|_| calls())).count_total, 0);
}

#[tokio::test(start_paused = true)]
async fn calls_that_wait_for_the_breaker_learn_a_limit_that_says_503() {
    let breaker = doggedly::BreakerSettings::new().wait_for(ms(60_000));
    let (policy, api) = (exact(), Upstream::builder("api").breaker(breaker).build().unwrap());
    let (start, refused) = (Instant::now(), Counter::default());
    // A bucket of five that refills at 20 a second.
    let free_at = std::cell::Cell::new(start);
    let request = || async {
        let has_room = free_at.get() <= Instant::now() + ms(200);
        free_at.update(|it| if has_room { it.max(Instant::now()) + ms(50) } else { it });
        tokio::time::sleep(ms(10)).await;
        if has_room { Ok(()) } else { Err(io::Error::other(refused.next().to_string())) }
    };
    let task = |_| async {
        for _ in 0..24 {
            let call = policy.retry(request).classify(|_| Some(doggedly::Failure::status(503)));
            call.upstream(&api).await.unwrap();
        }
    };
    join_all((0..50).map(task)).await;
    assert!(start.elapsed() < ms(80_000) && refused.count() < 120, "{}", refused.count());
}
