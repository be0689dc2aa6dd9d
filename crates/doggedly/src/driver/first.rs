//! The short way for a first try. Most calls succeed at once, and never need a [`Run`](super::Run).

use super::scope::{self, Inner};
use crate::Upstream;
use crate::engine::{self, Start, Tick};

/// A first try that has left without a run.
#[derive(Clone, Copy)]
pub(crate) struct First {
    pub(super) start: Start,
    pub(super) inner: Inner,
}

impl First {
    /// Lets the try leave, unless it takes a run to decide or to watch over it.
    #[inline(always)]
    pub fn start(
        policy: &engine::Policy,
        upstream: Option<&Upstream>,
        now: impl FnOnce() -> Tick,
    ) -> Option<First> {
        #[cfg(feature = "redis")]
        if upstream.is_some_and(|upstream| upstream.shared.is_some()) {
            return None;
        }
        if policy.idempotent() == Some(false) {
            return None;
        }
        let start = Start::now(policy, upstream.map(Upstream::engine), scope::deadline(), now)?;
        Some(First { start, inner: Inner::default() })
    }

    /// Makes the try, or one stretch of it.
    #[inline(always)]
    pub fn block_on<T>(&mut self, work: impl FnOnce() -> T) -> T {
        self.inner.watch(self.start.cut_at(), work)
    }

    /// Reports a success. Returns false if it takes a run to do so.
    #[inline(always)]
    pub fn succeeded(&self, upstream: Option<&Upstream>) -> bool {
        let is_settled = self.start.is_settled(upstream.map(Upstream::engine));
        #[cfg(feature = "metrics")]
        if is_settled {
            super::meters::succeeded(upstream, 1);
        }
        is_settled
    }
}
