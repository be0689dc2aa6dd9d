//! One try and its hedge, side by side.

use std::pin::Pin;
use std::task::{Context, Poll};

use super::{Rules, Tries};
use crate::driver::{Run, Timer, async_now};
use crate::engine::Tick;
use crate::{Hedge, clock};

pub(super) struct Race<'a, F, E> {
    hedge: &'a Hedge,
    started: Tick,
    copy: Second<'a, F>,
    timer: Pin<Box<Timer>>,
    /// The first copy's error, held back while the second may still succeed.
    first_error: Option<E>,
}

enum Second<'a, F> {
    Due(Tick),
    Admitting(Run<'a>),
    InFlight(Run<'a>, Pin<Box<Option<F>>>),
    Over,
}

impl<'a, F: Future<Output = Result<T, E>>, T, E> Race<'a, F, E> {
    pub fn new(hedge: &'a Hedge) -> Self {
        let started = async_now();
        let copy = hedge.delay().map_or(Second::Over, |delay| Second::Due(started + delay));
        Race { hedge, started, copy, timer: Box::pin(Timer::default()), first_error: None }
    }

    /// The first success of either copy, or else how the first copy ended.
    pub fn poll<R: Rules<T, E>, K>(
        &mut self,
        tries: &mut Tries<'a, T, E, R, K>,
        work: &mut impl FnMut() -> F,
        mut first: Pin<&mut Option<F>>,
        timer: Pin<&mut Timer>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<T, E>>> {
        if first.is_some() {
            match tries.poll_try(first.as_mut(), timer, context) {
                Poll::Ready(Some(Ok(value))) => return self.won(value),
                Poll::Ready(Some(Err(error))) if matches!(self.copy, Second::InFlight(..)) => {
                    self.first_error = Some(error);
                }
                Poll::Ready(ended) => return Poll::Ready(ended),
                Poll::Pending => {}
            }
        }
        match self.poll_copy(tries, work, context) {
            Poll::Ready(Some(value)) => {
                first.set(None);
                self.won(value)
            }
            Poll::Ready(None) if first.is_none() => Poll::Ready(self.first_error.take().map(Err)),
            _ => Poll::Pending,
        }
    }

    fn won(&self, value: T) -> Poll<Option<Result<T, E>>> {
        self.hedge.observe(async_now() - self.started);
        Poll::Ready(Some(Ok(value)))
    }

    /// The copy's value, or `None` if it was never sent or has failed.
    fn poll_copy<R: Rules<T, E>, K>(
        &mut self,
        tries: &mut Tries<'a, T, E, R, K>,
        work: &mut impl FnMut() -> F,
        context: &mut Context<'_>,
    ) -> Poll<Option<T>> {
        let timer = &mut self.timer;
        loop {
            self.copy = match std::mem::replace(&mut self.copy, Second::Over) {
                Second::Due(at) => match timer.as_mut().poll_until(at, context) {
                    Poll::Pending => break self.copy = Second::Due(at),
                    Poll::Ready(()) => {
                        tries.engine().hedged(self.hedge).map_or(Second::Over, Second::Admitting)
                    }
                },
                Second::Admitting(mut run) => match run.poll_ready(timer.as_mut(), context) {
                    Poll::Pending => break self.copy = Second::Admitting(run),
                    Poll::Ready(Err(_)) => Second::Over,
                    Poll::Ready(Ok(())) => {
                        let copy = Box::pin(Some(run.block_on(&mut *work)));
                        Second::InFlight(run, copy)
                    }
                },
                Second::InFlight(mut run, mut copy) => {
                    match run.poll_try(copy.as_mut(), timer.as_mut(), context) {
                        Poll::Pending => break self.copy = Second::InFlight(run, copy),
                        Poll::Ready(Some(Ok(value))) => return Poll::Ready(Some(value)),
                        Poll::Ready(Some(Err(error))) => {
                            let failure = Hedge::lost(tries.read(&error));
                            run.call.failed(async_now(), &failure, &mut clock::rng());
                            Second::Over
                        }
                        Poll::Ready(None) => Second::Over,
                    }
                }
                Second::Over => return Poll::Ready(None),
            };
        }
        Poll::Pending
    }
}
