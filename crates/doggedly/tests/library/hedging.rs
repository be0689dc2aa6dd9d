use std::io;
use std::rc::Rc;

use doggedly::{Hedge, Policy, Upstream};
use tokio::time::{Instant, sleep};

use crate::support::{Counter, exact, ms, reset};

/// Makes one call whose copies take these milliseconds and succeed or fail. Returns the winner's
/// number, the time in tenths of a second and the copies sent.
async fn race(policy: Policy, api: &Upstream, copies: &[(u64, bool)]) -> (Option<u32>, u128, u32) {
    let (hedge, sent, start, held) =
        (Hedge::after(ms(100)), Counter::default(), Instant::now(), Rc::new(()));
    let work = || async {
        let (number, _connection) = (sent.next(), Rc::clone(&held));
        let (takes, succeeds) = copies[number as usize - 1];
        sleep(ms(takes)).await;
        if succeeds { Ok(number) } else { reset() }
    };
    let mut call = std::pin::pin!(policy.retry(work).hedge(&hedge).upstream(api).into_future());
    let winner = call.as_mut().await.ok();
    assert_eq!(Rc::strong_count(&held), 1, "the loser is cancelled");
    (winner, start.elapsed().as_millis() / 100, sent.count())
}

#[tokio::test(start_paused = true)]
async fn the_first_success_wins() {
    let api = Upstream::new("api");
    assert_eq!(race(exact(), &api, &[(50, true)]).await, (Some(1), 0, 1));
    assert_eq!(race(exact(), &api, &[(5000, true), (100, true)]).await, (Some(2), 2, 2));
    assert_eq!(race(exact(), &api, &[(300, true), (5000, true)]).await, (Some(1), 3, 2));
}

#[tokio::test(start_paused = true)]
async fn a_try_fails_only_when_both_copies_have() {
    let api = Upstream::new("api");
    assert_eq!(race(exact(), &api, &[(200, false), (300, true)]).await, (Some(2), 4, 2));
    assert_eq!(race(exact(), &api, &[(500, true), (100, false)]).await, (Some(1), 5, 2));
    assert_eq!(
        race(exact(), &api, &[(200, false), (200, false), (0, true)]).await,
        (Some(3), 13, 3)
    );
    assert_eq!(
        race(exact().deadline(ms(900)), &api, &[(200, false), (5000, true)]).await,
        (None, 9, 2)
    );
}

#[tokio::test(start_paused = true)]
async fn no_copy_is_sent_of_unsafe_work_or_past_the_guards() {
    let slow = [(500, true), (0, true)];
    let alone = (Some(1), 5, 1);
    assert_eq!(race(exact().idempotent(false), &Upstream::new("api"), &slow).await, alone);
    let capped = Upstream::builder("api").concurrency(1).build().unwrap();
    assert_eq!(race(exact(), &capped, &slow).await, alone);
    let broke = Upstream::new("api");
    let later = doggedly::clock::tick(Instant::now().into_std()) + ms(200);
    while broke.engine().guards(|guards| guards.spend_retry(later)) {}
    assert_eq!(race(exact(), &broke, &slow).await, alone);
}

/// The slowest of 2,000 calls after the first 100, and the copies sent for all of them.
async fn run(hedge: &Hedge, latency: impl Fn(u32) -> u64) -> (u128, u32) {
    let (policy, sent, mut slowest) = (exact(), Counter::default(), 0);
    let work = || async {
        sleep(ms(latency(sent.next()))).await;
        io::Result::Ok(())
    };
    for call in 0..2000 {
        let start = Instant::now();
        policy.retry(work).hedge(hedge).await.unwrap();
        slowest = if call < 100 { 0 } else { slowest.max(start.elapsed().as_millis()) };
    }
    (slowest, sent.count())
}

#[tokio::test(start_paused = true)]
async fn a_learned_percentile_cuts_the_tail_for_few_copies() {
    let latency = |n: u32| if n.is_multiple_of(100) { 5000 } else { 80 + u64::from(n * 7 % 41) };
    let (slowest, sent) = run(&"p97".parse().unwrap(), latency).await;
    assert!(slowest < 300 && sent <= 2100, "{slowest} ms, {sent} sent");
}

#[tokio::test(start_paused = true)]
async fn an_upstream_that_is_slow_all_over_gets_little_more_load() {
    let (_, sent) = run(&Hedge::after(ms(10)), |_| 100).await;
    assert!((2200..=2220).contains(&sent), "{sent}");
}
