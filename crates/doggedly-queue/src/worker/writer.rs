//! The thread that talks to the store, so that a slow disk or server holds up no try in flight.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{io, panic};

use bytes::Bytes;
use doggedly::clock;
use doggedly_core::Tick;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::Sink;
use crate::counts::Tally;
use crate::error::{Result, StoreError};
use crate::job::Filter;
use crate::store::{Change, Claim, Claimed, Commit, Lane, LaneNumber, News, SharedStore, Slots};

/// How often the store is asked what others have done: soon after any work, and when idle.
const NEWS_WHEN_BUSY: Duration = Duration::from_millis(20);
const NEWS_WHEN_IDLE: Duration = Duration::from_millis(100);
const IDLE_AFTER: Duration = Duration::from_secs(2);

/// All that the worker wants of the store at one time. It is done in this order.
#[derive(Default)]
pub(super) struct Round {
    pub slots: Vec<Slots>,
    pub commit: Option<Commit>,
    /// So many lanes after this one.
    pub list: Option<(LaneNumber, usize)>,
    pub claims: Vec<Claim>,
    pub news: bool,
}

pub(super) enum Reply {
    /// The time of the first of these slots.
    Reserved(Slots, Tick),
    /// The round's commit, if it had one, is stored. With the lanes that jobs moved to.
    Committed(Vec<Lane>),
    /// With whether there may be more.
    Listed(Vec<Lane>, bool),
    Claimed(Claim, Claimed),
    /// As it stood after this many rounds.
    News(News, u64),
    /// The sink gets nothing more. The store still works.
    SinkFailed(io::Error),
    /// The last reply.
    Left(Result<Tally>),
}

pub(super) struct Writer {
    store: SharedStore,
    rounds: Option<mpsc::Sender<Round>>,
    replies: UnboundedReceiver<Reply>,
    thread: Option<JoinHandle<()>>,
}

impl Writer {
    /// `new_run` is false for a worker that returns after losing its lease.
    pub fn start(store: SharedStore, sink: Arc<Mutex<Option<Sink>>>, new_run: bool) -> Self {
        let (rounds, incoming) = mpsc::channel();
        let (outgoing, replies) = unbounded_channel();
        let mut server =
            Server { store: store.clone(), sink, replies: outgoing, rounds: 0, told: None };
        let thread = thread::spawn(move || {
            let outcome = server.run(&incoming, new_run);
            server.reply(Reply::Left(outcome));
        });
        Self { store, rounds: Some(rounds), replies, thread: Some(thread) }
    }

    pub fn submit(&self, round: Round) {
        // If the thread has ended, its last reply says why.
        if let Some(rounds) = &self.rounds {
            let _ = rounds.send(round);
        }
    }

    /// Has the thread leave the store once the rounds submitted so far are done.
    pub fn finish(&mut self) {
        self.rounds = None;
    }

    /// Stops waiting for a server that is away.
    pub fn hurry(&self) {
        self.store.give_up.set(true);
    }

    pub fn poll_reply(&mut self, context: &mut Context<'_>) -> Poll<Reply> {
        self.replies.poll_recv(context).map(|reply| {
            reply.unwrap_or_else(|| match self.thread.take().map(JoinHandle::join) {
                Some(Err(payload)) => panic::resume_unwind(payload),
                _ => unreachable!("nothing is asked after the last reply"),
            })
        })
    }
}

impl Drop for Writer {
    /// Waits for the thread, so that the batch can be worked again as soon as the future is gone.
    fn drop(&mut self) {
        self.finish();
        self.hurry();
        let _ = self.thread.take().map(JoinHandle::join);
        self.store.give_up.set(false);
    }
}

struct Server {
    store: SharedStore,
    sink: Arc<Mutex<Option<Sink>>>,
    replies: UnboundedSender<Reply>,
    rounds: u64,
    told: Option<(News, u64)>,
}

impl Server {
    fn run(&mut self, rounds: &mpsc::Receiver<Round>, new_run: bool) -> Result<Tally> {
        let alone = self.store.lock().join()?;
        let served = self.serve(rounds, new_run && alone);
        let mut store = self.store.lock();
        let left = store.leave();
        served.and(left).and_then(|()| store.tally())
    }

    fn serve(&mut self, rounds: &mpsc::Receiver<Round>, begins_run: bool) -> Result<()> {
        if begins_run {
            self.store.lock().retry(&Filter::refused_accounts())?;
        }
        let (mut last_round, mut news_due) = (Instant::now(), Instant::now());
        loop {
            let now = Instant::now();
            if now >= news_due {
                self.news()?;
                let is_idle = now - last_round > IDLE_AFTER;
                news_due = Instant::now() + if is_idle { NEWS_WHEN_IDLE } else { NEWS_WHEN_BUSY };
            }
            match rounds.recv_timeout(news_due.saturating_duration_since(now)) {
                Ok(round) => {
                    last_round = Instant::now();
                    if round.news {
                        news_due = last_round;
                    }
                    self.round(round)?;
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
            }
        }
    }

    fn round(&mut self, round: Round) -> Result<(), StoreError> {
        self.rounds += 1;
        for slots in round.slots {
            let first = self.store.lock().reserve(slots)?;
            self.reply(Reply::Reserved(slots, first.unwrap_or_default()));
        }
        let moved_to = match &round.commit {
            Some(commit) => self.store.lock().commit(commit)?,
            None => Vec::new(),
        };
        self.reply(Reply::Committed(moved_to));
        if let Some(commit) = round.commit {
            self.pass_on_results(commit);
        }
        if let Some((after, count)) = round.list {
            let lanes = self.store.lock().lanes(after, count)?;
            let more = lanes.len() == count;
            self.reply(Reply::Listed(lanes, more));
        }
        if !round.claims.is_empty() {
            let claimed = self.store.lock().claim(&round.claims, clock::now())?;
            for (claim, claimed) in round.claims.into_iter().zip(claimed) {
                self.reply(Reply::Claimed(claim, claimed));
            }
        }
        Ok(())
    }

    fn pass_on_results(&self, commit: Commit) {
        let mut sink = self.sink.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(write) = sink.as_mut() else { return };
        let results: Vec<Bytes> = (commit.changes.into_iter())
            .filter_map(|(_, change)| match change {
                Change::Done(result) if !result.is_empty() => Some(result),
                _ => None,
            })
            .collect();
        if !results.is_empty()
            && let Err(error) = write(&results)
        {
            *sink = None;
            self.reply(Reply::SinkFailed(error));
        }
    }

    fn news(&mut self) -> Result<()> {
        let news = (self.store.lock().news()?, self.rounds);
        if self.told.as_ref() != Some(&news) {
            self.reply(Reply::News(news.0.clone(), news.1));
            self.told = Some(news);
        }
        Ok(())
    }

    fn reply(&self, reply: Reply) {
        // A worker that is gone has also hung up on the rounds.
        let _ = self.replies.send(reply);
    }
}
