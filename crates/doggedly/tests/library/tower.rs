use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use doggedly::tower::{Idempotent, LastStatus, RetryLayer};
use doggedly::{Reason, Upstream};
use futures_util::future::join_all;
use tokio::time::{Instant, sleep};
use tower::{Service, ServiceBuilder, ServiceExt};

use crate::support::{exact, ms, reset};

/// Fails until its request, a count of failures to come, is used up.
async fn flaky(failures: Arc<AtomicU32>) -> io::Result<Instant> {
    sleep(ms(10)).await;
    failures
        .fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1))
        .map_or(Ok(Instant::now()), |_| reset())
}

#[tokio::test(start_paused = true)]
async fn readiness_is_awaited_for_each_try_and_not_held_through_a_wait() {
    // The limit panics if it is called without having been found ready.
    let service = ServiceBuilder::new()
        .layer(RetryLayer::plain(exact()))
        .concurrency_limit(1)
        .service_fn(flaky);
    let start = Instant::now();
    let calls = [2, 0, 1].map(|failures| service.clone().oneshot(Arc::new(failures.into())));
    let seconds = join_all(calls).await.into_iter().map(|end| (end.unwrap() - start).as_secs());
    assert_eq!(Vec::from_iter(seconds), [3, 0, 1]);
}

#[tokio::test(start_paused = true)]
async fn backpressure_passes_through() {
    let mut first = ServiceBuilder::new()
        .layer(RetryLayer::plain(exact()))
        .concurrency_limit(1)
        .service_fn(flaky);
    let mut second = first.clone();
    let call = first.ready().await.unwrap().call(Arc::default());
    assert!(tokio::time::timeout(ms(100), second.ready()).await.is_err());
    call.await.unwrap();
    assert!(second.ready().await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn the_callers_rule_decides_and_the_error_is_kept() {
    let layer = RetryLayer::plain(exact()).when(|error| error.to_string() == "busy");
    let service = ServiceBuilder::new()
        .layer(layer)
        .service_fn(|word: &'static str| async move { Err::<(), _>(word) });
    let error = service.clone().oneshot("busy").await.unwrap_err();
    assert_eq!((error.attempts(), error.into_inner().to_string()), (4, "busy".into()));
    assert_eq!(service.oneshot("wrong").await.unwrap_err().reason(), Reason::Permanent);
}

#[tokio::test(start_paused = true)]
async fn a_request_may_be_marked_and_silence_ends() {
    let silent = |_: http::Request<()>| std::future::pending::<io::Result<http::Response<()>>>();
    let service = ServiceBuilder::new().layer(RetryLayer::http(exact())).service_fn(silent);
    let post = || http::Request::post("http://api.example/");
    let error = service.clone().oneshot(post().body(()).unwrap()).await.unwrap_err();
    assert_eq!((error.reason(), error.attempts()), (Reason::Unsafe, 1));
    let marked = post().extension(Idempotent(true)).body(()).unwrap();
    assert_eq!(service.oneshot(marked).await.unwrap_err().attempts(), 4);
}

#[tokio::test(start_paused = true)]
async fn a_cut_retry_leaves_the_earlier_error_or_status() {
    async fn last_error(first: io::Result<u16>) -> doggedly::tower::BoxError {
        let first = Arc::new(std::sync::Mutex::new(Some(first)));
        let answer_once = move |_: http::Request<()>| {
            let first = first.lock().unwrap().take();
            async move {
                let Some(status) = first else { return std::future::pending().await };
                io::Result::Ok(http::Response::builder().status(status?).body(()).unwrap())
            }
        };
        let layer = RetryLayer::http(exact().deadline(ms(5000)));
        let service = ServiceBuilder::new().layer(layer).service_fn(answer_once);
        let error = service.oneshot(http::Request::new(())).await.unwrap_err();
        assert_eq!((error.reason(), error.attempts()), (Reason::Deadline, 2));
        error.into_last_error().unwrap()
    }
    assert!(last_error(reset()).await.is::<io::Error>());
    assert_eq!(last_error(Ok(503)).await.downcast_ref(), Some(&LastStatus(503)));
}

#[tokio::test(start_paused = true)]
async fn a_first_try_is_cut_counted_and_reported_like_any_other() {
    let api = Upstream::new("api");
    let layer = RetryLayer::plain(exact().attempts(2).attempt_timeout(ms(100))).upstream(&api);
    let service = ServiceBuilder::new().layer(layer).service_fn(|takes| async move {
        sleep(ms(takes)).await;
        io::Result::Ok(())
    });
    for _ in 0..100 {
        service.clone().oneshot(1).await.unwrap();
    }
    let error = service.clone().oneshot(500).await.unwrap_err();
    assert_eq!((error.reason(), error.attempts()), (Reason::Attempts, 2));
    let ends = join_all((0..100).map(|_| service.clone().oneshot(500))).await;
    assert!(ends.into_iter().any(|end| end.unwrap_err().reason() == Reason::CircuitOpen));
}

#[tokio::test(start_paused = true)]
async fn towers_own_timeout_is_one() {
    let silent = |_: http::Request<()>| std::future::pending::<io::Result<http::Response<()>>>();
    let service =
        ServiceBuilder::new().layer(RetryLayer::http(exact())).timeout(ms(50)).service_fn(silent);
    for (method, end) in [("GET", (Reason::Attempts, 4)), ("POST", (Reason::Unsafe, 1))] {
        let request = http::Request::builder().method(method).uri("http://api/").body(()).unwrap();
        let error = service.clone().oneshot(request).await.unwrap_err();
        assert_eq!((error.reason(), error.attempts()), end);
    }
}
