use std::error::Error;
use std::io::{self, ErrorKind};

use doggedly::testing::{no_wait, waited};
use doggedly::{GaveUp, Policy, Reason, Upstream, retry};

use crate::support::{Counter, exact, ms, reset, secs};

#[test]
fn a_function_keeps_its_signature_and_its_own_error() {
    #[derive(Debug, PartialEq, thiserror::Error)]
    #[error("busy")]
    struct Busy(u32);

    #[retry(attempts = 3, wait = 250ms, jitter = "none", deadline = "1m", when = |error| error.0 < 9)]
    fn busy(tries: &Counter) -> Result<(), Busy> {
        Err(Busy(tries.next()))
    }

    let busy: fn(&Counter) -> Result<(), Busy> = busy;
    no_wait(|| {
        assert_eq!(busy(&Counter::default()), Err(Busy(3)));
        assert_eq!(busy(&Counter::default()), Err(Busy(3)));
        assert_eq!(waited(), 2 * ms(750));
    });
}

#[test]
fn a_body_works_as_it_would_unwrapped() {
    #[retry]
    fn first<'w, T: AsRef<str>>(work: &Counter, words: &'w [T]) -> Result<&'w str, Box<dyn Error>> {
        if words.is_empty() {
            return Err(Box::new(io::Error::other("empty")));
        }
        work.after(2)?;
        Ok(words[0].as_ref())
    }

    #[retry(kind.connection.attempts = 9, statuses = [429, 503])]
    fn numbers(work: &Counter) -> io::Result<impl Iterator<Item = u32> + use<>> {
        Ok(0..work.after(8)?)
    }

    assert_eq!(no_wait(|| first(&Counter::default(), &["a"])).unwrap(), "a");
    assert_eq!(no_wait(|| numbers(&Counter::default())).unwrap().count(), 9);
}

struct Account {
    policy: Policy,
    bank: Upstream,
    tries: u32,
}

impl Account {
    fn count(&mut self) -> u32 {
        self.tries += 1;
        self.tries
    }

    #[retry(policy = self.policy, upstream = self.bank)]
    async fn sync(&mut self, owner: String) -> anyhow::Result<String> {
        tokio::task::yield_now().await;
        if self.count() < 3 {
            reset()?
        }
        Ok(owner.clone())
    }

    #[retry(upstream = self.bank, fallback = |_| 0)]
    fn balance(&self) -> io::Result<u32> {
        Ok(100)
    }
}

#[tokio::test(start_paused = true)]
async fn methods_may_be_async_and_use_their_own_policy_and_upstream() {
    let mut account = Account { policy: exact(), bank: Upstream::new("bank"), tries: 0 };
    let task = tokio::spawn(async move { (account.sync("ada".into()).await.unwrap(), account) });
    let (owner, mut account) = task.await.unwrap();
    assert_eq!((&*owner, account.tries, account.balance().unwrap()), ("ada", 3, 100));

    account.bank.open();
    let error = account.sync(owner).await.unwrap_err();
    assert_eq!(error.downcast_ref::<GaveUp>().unwrap().reason(), Reason::CircuitOpen);
    assert_eq!(account.balance().unwrap(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_deadline_cuts_an_async_function() {
    #[retry(deadline = 3)]
    async fn hang() -> io::Result<()> {
        std::future::pending().await
    }
    assert_eq!(hang().await.unwrap_err().kind(), ErrorKind::TimedOut);
}

#[tokio::test(start_paused = true)]
async fn a_function_with_no_way_to_report_a_cut_is_cut_by_the_policy_around_it() {
    #[retry]
    async fn hang() -> Result<(), std::fmt::Error> {
        std::future::pending().await
    }
    let error = exact().deadline(secs(1)).retry(hang).await.unwrap_err();
    assert_eq!(error.reason(), Reason::Deadline);
}
