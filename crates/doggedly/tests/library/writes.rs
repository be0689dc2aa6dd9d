//! Whatever repeats an attempt obeys the resend rule for every write inside it.

use std::time::Duration;

use doggedly::reqwest::Idempotent;
use doggedly::scope::{carry, carry_fn};
use doggedly::{Again, Hedge, Kind, Policy, Reason};
use doggedly_flaky::{Reply, Server};
use doggedly_queue::{Filter, Queue, Task};

use crate::support::{Counter, LIMIT, brisk, client, ms, reset, runtime, secs, send};

const AGAIN: Again = Again::new(Kind::Throttled);

fn keyed() -> Policy {
    brisk().idempotency_header("Idempotency-Key")
}

fn keys(server: &Server, path: &str) -> Vec<String> {
    server
        .requests(path)
        .iter()
        .map(|seen| seen.header("idempotency-key").unwrap().into())
        .collect()
}

#[tokio::test]
async fn no_rule_repeats_a_post_that_may_have_been_applied() {
    let (server, http, policy) = (Server::start(), client(brisk()), brisk());
    for reply in [Reply::status(200), Reply::status(500), Reply::status(408), Reply::hang_up()] {
        server.clear();
        let url = server.script("/pay", [reply]) + "?token=CANARY";
        let pay = || async { http.post(&url).send().await.is_ok() };
        let asked =
            policy.retry(|| async { Err::<(), _>((pay().await, AGAIN).1) }).await.unwrap_err();
        let ruled = policy.retry(|| async { Err::<(), _>((pay().await, "no").1) }).when(|_| true);
        let unmet = policy.retry(|| async { Ok::<_, ()>(pay().await) }).until(|_| false);
        let reasons =
            [asked.reason(), ruled.await.unwrap_err().reason(), unmet.await.unwrap_err().reason()];
        assert_eq!((reasons, server.requests("/pay").len()), ([Reason::Unsafe; 3], 3));
        let message = asked.to_string();
        assert!(message.contains(&format!("POST {} may", server.url("/pay"))), "{message}");
        assert!(message.contains("idempotency_header") && !message.contains("CANARY"));
    }
}

#[tokio::test]
async fn a_good_post_before_a_failing_get_is_repeated_only_if_idempotent() {
    let (server, http) = (Server::start(), client(brisk().attempts(1)));
    let (pay, receipt) = (server.script("/pay", [200]), server.script("/receipt", [503]));
    let work = async |marked: Option<bool>| {
        let post = http.post(&pay);
        send(if let Some(it) = marked { post.with_extension(Idempotent(it)) } else { post })
            .await?;
        send(http.get(&receipt)).await
    };
    for (policy, marked, expected) in [
        (brisk(), None, (Reason::Unsafe, 1)),
        (brisk(), Some(true), (Reason::Attempts, 4)),
        (brisk().idempotent(true), None, (Reason::Attempts, 4)),
        (brisk().idempotent(true), Some(false), (Reason::Unsafe, 1)),
    ] {
        let before = server.requests("/pay").len();
        let error = policy.retry(|| work(marked)).when(|_| true).await.unwrap_err();
        assert_eq!((error.reason(), server.requests("/pay").len() - before), expected);
    }
}

#[tokio::test]
async fn reads_and_refused_writes_never_stop_a_retry() {
    let (server, http) = (Server::start(), client(brisk().attempts(1)));
    let requests = [
        ("/graphql", r#"{"query": "query Q { shop { name } }"}"#, 200),
        ("/oauth/token", "grant_type=client_credentials", 200),
        ("/v1/chat/completions", r#"{"model": "m", "messages": [{}]}"#, 200),
        ("/orders", "sku=1", 422),
    ];
    for (path, body, status) in requests {
        let url = server.script(path, [status]);
        let work = || async {
            http.post(&url).body(body).send().await.map(drop).map_or(Ok(()), |()| reset())
        };
        assert_eq!(brisk().retry(work).await.unwrap_err().attempts(), 4, "{path}");
    }
}

#[tokio::test]
async fn another_callers_write_does_not_count() {
    let (server, http, policy) = (Server::start(), client(brisk()), brisk());
    let (pay, paid) = (server.script("/pay", [200]), tokio::sync::Semaphore::new(0));
    let reader = policy.retry(|| async { paid.acquire().await.map_or(Ok(()), |_| reset()) });
    let payer = async { (send(http.post(&pay)).await, paid.add_permits(1)) };
    assert_eq!(tokio::join!(reader.into_future(), payer).0.unwrap_err().attempts(), 4);
}

#[tokio::test]
async fn a_keyed_post_goes_again_under_its_key_and_the_next_call_gets_another() {
    let (server, http) = (Server::start(), client(keyed()));
    let url = server.script("/pay", [200]);
    for _ in 0..2 {
        let attempts = Counter::default();
        let work = || async {
            send(http.post(&url).body("tea")).await?;
            send(http.post(&url).body("tea")).await?;
            anyhow::Ok(attempts.after(1)?)
        };
        brisk().retry(work).await.unwrap();
    }
    let keys = keys(&server, "/pay");
    let first_seen = keys.iter().map(|key| keys.iter().position(|each| each == key).unwrap());
    assert_eq!(Vec::from_iter(first_seen), [0, 1, 0, 1, 4, 5, 4, 5]);
}

#[tokio::test]
async fn a_write_that_differs_from_the_earlier_attempts_is_not_sent() {
    let (server, http) = (Server::start(), client(keyed()));
    let url = server.script("/pay", [200]);
    for part in ["url", "body", "key"] {
        let (attempts, before) = (Counter::default(), server.log().len());
        let work = || async {
            let number = attempts.next().to_string();
            let request = match part {
                "url" => http.post(format!("{url}?n={number}")),
                "body" => http.post(&url).body(number),
                _ => http.post(&url).header("idempotency-key", number),
            };
            send(request).await?;
            anyhow::Ok(reset::<()>()?)
        };
        let error = brisk().retry(work).await.unwrap_err();
        assert_eq!((error.reason(), server.log().len() - before), (Reason::Unsafe, 1), "{part}");
        assert!(error.to_string().contains("another URL, body or key"));
    }
}

#[tokio::test]
async fn work_that_is_carried_to_a_task_or_a_thread_belongs_to_the_attempt() {
    let (server, http, policy) = (Server::start(), client(brisk()), brisk());
    let url = server.script("/pay", [200]);
    let in_task =
        || async { tokio::spawn(carry(send(http.post(&url)))).await.map_or(Ok(()), |_| reset()) };
    assert_eq!(policy.retry(in_task).await.unwrap_err().reason(), Reason::Unsafe);
    let in_thread = || {
        let post = client(brisk()).post(&url);
        let thread = std::thread::spawn(carry_fn(|| runtime().block_on(send(post)).is_ok()));
        thread.join().map_or(Ok(()), |_| reset())
    };
    assert_eq!(policy.retry(in_thread).call().unwrap_err().reason(), Reason::Unsafe);
    assert_eq!(server.log().len(), 2);

    let left = || async { (tokio::spawn(carry(tokio::time::sleep(secs(99)))), reset::<()>()).1 };
    assert!(policy.retry(left).await.unwrap_err().to_string().contains("left running"));
    let ended = || async { tokio::spawn(carry(async {})).await.map_or(Ok(()), |()| reset()) };
    assert_eq!(policy.retry(ended).await.unwrap_err().attempts(), 4);
}

#[test]
fn a_write_is_seen_through_any_depth_of_policies() {
    fn nest(depth: u32) -> Result<(), &'static str> {
        match depth {
            0 => brisk().idempotent(false).retry(|| Ok::<_, ()>(())).call().map_err(|_| "no"),
            _ => brisk().retry(|| nest(depth - 1)).call().map_err(|_| "no"),
        }
    }
    let work = || nest(70).map_or(Ok(()), |()| reset());
    assert_eq!(brisk().retry(work).call().unwrap_err().reason(), Reason::Unsafe);
}

#[tokio::test]
async fn of_a_hedges_copies_the_first_to_write_cancels_the_other() {
    let (server, http, policy) = (Server::start(), client(brisk()), brisk());
    let url = server.script("/pay", [Reply::status(200).delay(ms(200))]);
    for (delays, winner) in [([0, 0], 1), ([60_000, 0], 2), ([20, 20], 1)] {
        let (hedge, copies, before) = (Hedge::after(ms(5)), Counter::default(), server.log().len());
        let work = || async {
            let copy = copies.next();
            tokio::time::sleep(ms(delays[copy as usize - 1])).await;
            send(http.post(&url)).await.map(|_| copy)
        };
        let won = policy.retry(work).hedge(&hedge).await.unwrap();
        assert_eq!((won, server.log().len() - before), (winner, 1));
    }
}

#[tokio::test(start_paused = true)]
async fn a_hedges_quick_bad_value_does_not_beat_the_slow_good_one() {
    let (hedge, copies, policy) = (Hedge::after(ms(5)), Counter::default(), brisk().attempts(1));
    let work = || async {
        let copy = copies.next();
        tokio::time::sleep(if copy == 1 { secs(1) } else { Duration::ZERO }).await;
        Ok::<_, ()>(copy)
    };
    assert_eq!(policy.retry(work).until(|copy| *copy == 1).hedge(&hedge).await.unwrap(), 1);
}

struct Jobs {
    queue: Queue<()>,
    _folder: tempfile::TempDir,
}

impl Jobs {
    fn one() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let queue = Queue::open(folder.path().join("jobs.db")).unwrap();
        queue.put(()).unwrap();
        Jobs { queue, _folder: folder }
    }

    /// Works the job in two runs, and gives the reason for which it failed.
    async fn work(
        &self,
        policy: Policy,
        handler: impl AsyncFn(Task<()>) -> anyhow::Result<()>,
    ) -> Option<Reason> {
        for _ in 0..2 {
            self.queue.worker().policy(policy.clone()).run(|task| handler(task)).await.unwrap();
        }
        self.queue.failed(&Filter::default()).unwrap().first().map(|job| job.reason)
    }
}

#[tokio::test]
async fn a_queue_never_repeats_a_handlers_post() {
    let (server, http) = (Server::start(), client(brisk()));
    server.script("/receipt", [403]);
    for reply in [Reply::hang_up(), Reply::silence(), Reply::redirect(303, "/receipt"), 200.into()]
    {
        let (url, before) = (server.script("/pay", [reply]), server.requests("/pay").len());
        let handler = async |_| send(http.post(&url)).await.and(Err(AGAIN.into()));
        let jobs = Jobs::one();
        assert_eq!(jobs.work(brisk().attempt_timeout(LIMIT), handler).await, Some(Reason::Unsafe));
        assert_eq!(server.requests("/pay").len() - before, 1);
        assert!(
            jobs.queue.failed(&Filter::default()).unwrap()[0].details.excerpt.contains("/pay may")
        );
    }
}

#[tokio::test]
async fn a_jobs_keyed_post_keeps_its_key_across_attempts_and_runs() {
    let (server, http) = (Server::start(), client(keyed()));
    let (pay, login) = (server.script("/pay", [200]), server.script("/login", [401, 200]));
    let handler = async |task: Task<()>| {
        send(http.post(&pay).body("tea")).await?;
        if task.attempt == 1 { Err(AGAIN.into()) } else { send(http.get(&login)).await.map(drop) }
    };
    assert_eq!(Jobs::one().work(brisk(), handler).await, None);
    let mut sent = keys(&server, "/pay");
    assert_eq!((sent.len(), (sent.dedup(), sent.len()).1), (4, 1));

    let (refused, count) = (server.script("/refused", [401]), Counter::default());
    for after_the_post in [None, Some(&refused)] {
        let before = server.requests("/pay").len();
        let changing = async |_| {
            send(http.post(&pay).body(count.next().to_string())).await?;
            send(http.get(after_the_post.ok_or(AGAIN)?)).await.map(drop)
        };
        assert_eq!(Jobs::one().work(brisk(), changing).await, Some(Reason::Unsafe));
        assert_eq!(server.requests("/pay").len() - before, 1);
    }
}

#[test]
fn a_job_that_is_put_without_an_id_is_a_write() {
    let Jobs { queue, _folder } = Jobs::one();
    let put = |entry: doggedly_queue::Entry<()>| {
        let work = || queue.put(entry.clone()).map_or(Ok(()), |_| reset());
        brisk().retry(work).call().unwrap_err().reason()
    };
    assert_eq!(put(().into()), Reason::Unsafe);
    assert_eq!(put(doggedly_queue::Entry::new(()).id("once")), Reason::Attempts);
    assert_eq!(queue.counts().unwrap().jobs, 3);
}

#[tokio::test]
async fn again_goes_before_the_callers_rule_in_every_driver() {
    let error = brisk().retry(|| Err::<(), _>(AGAIN)).when(|_| false).call().unwrap_err();
    assert_eq!(error.attempts(), 4);
    let jobs = Jobs::one();
    jobs.queue
        .worker()
        .policy(brisk())
        .when(|_| false)
        .run(async |_| Err::<(), _>(AGAIN))
        .await
        .unwrap();
    assert_eq!(jobs.queue.failed(&Filter::default()).unwrap()[0].attempts, 4);
}

#[tokio::test]
async fn an_upload_that_was_turned_away_is_made_anew_by_the_attempt_around_it() {
    let (server, http, policy) = (Server::start(), client(brisk()), brisk());
    for (status, end, sent) in [(429, Ok(200), 2), (500, Err(Reason::Unsafe), 1)] {
        server.clear();
        let url = server.script("/upload", [status, 200]);
        let upload = || async {
            let stream = futures_util::stream::iter([Ok::<_, std::io::Error>("scan")]);
            let response = http.post(&url).body(reqwest::Body::wrap_stream(stream)).send().await?;
            anyhow::Ok(response.error_for_status()?.status().as_u16())
        };
        assert_eq!(policy.retry(upload).await.map_err(|error| error.reason()), end);
        assert_eq!(server.requests("/upload").len(), sent);
    }
}
