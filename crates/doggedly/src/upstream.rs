//! The guards that calls share, and how they are set up.

use std::fmt;
use std::num::NonZeroU32;
#[cfg(feature = "redis")]
use std::sync::Arc;

use crate::engine::{self, UpstreamSettings};
#[cfg(feature = "redis")]
use crate::shared::{Problem, Redis, Server, Shared};
use crate::{BreakerSettings, Circuit, Rate, clock};

/// What calls to one API, account or task share: a retry budget, a breaker, a pacer and a cap on
/// concurrency. Clones share them too, across threads.
///
/// ```
/// use doggedly::Upstream;
///
/// let search = Upstream::new("search");
/// let billing = Upstream::builder("billing").rate("50/s").concurrency(8).build()?;
/// # Ok::<(), doggedly::UpstreamError>(())
/// ```
#[derive(Clone)]
pub struct Upstream {
    pub(crate) guards: engine::Upstream,
    #[cfg(feature = "redis")]
    pub(crate) shared: Option<Shared>,
    #[cfg(feature = "metrics")]
    pub(crate) done: std::sync::Arc<metrics::Key>,
}

impl Upstream {
    /// An upstream with every guard on, which learns its rate limit from throttling and has no cap
    /// on concurrency. A limiter that says 503, as nginx's does, opens its circuit breaker instead,
    /// unless calls [wait for that](crate::BreakerSettings::wait_for).
    pub fn new(name: impl Into<String>) -> Upstream {
        engine::Upstream::new(name).into()
    }

    /// Starts an upstream with settings of its own.
    pub fn builder(name: impl Into<String>) -> UpstreamBuilder {
        UpstreamBuilder {
            name: name.into(),
            settings: Ok(UpstreamSettings::default()),
            #[cfg(feature = "redis")]
            server: None,
        }
    }

    /// The name it was given.
    pub fn name(&self) -> &str {
        self.guards.name()
    }

    /// The state of the breaker.
    pub fn circuit(&self) -> Circuit {
        self.guards.circuit(clock::now())
    }

    /// Opens the breaker by hand. Every call is refused until [`close`](Self::close).
    pub fn open(&self) {
        self.guards.open();
        #[cfg(feature = "redis")]
        self.shared.iter().for_each(Shared::publish);
    }

    /// Closes the breaker by hand.
    pub fn close(&self) {
        #[cfg(feature = "redis")]
        self.shared.iter().for_each(Shared::close);
        self.guards.close();
    }

    /// The upstream in the engine's form.
    #[doc(hidden)]
    pub fn engine(&self) -> &engine::Upstream {
        &self.guards
    }
}

#[doc(hidden)]
impl From<engine::Upstream> for Upstream {
    fn from(guards: engine::Upstream) -> Upstream {
        Upstream {
            #[cfg(feature = "metrics")]
            done: crate::driver::meters::done_key(&guards).into(),
            #[cfg(feature = "redis")]
            shared: None,
            guards,
        }
    }
}

impl fmt::Debug for Upstream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.guards.fmt(f)
    }
}

/// The settings of an [`Upstream`] to be. A senseless one is reported by [`build`](Self::build).
#[derive(Clone)]
#[must_use]
pub struct UpstreamBuilder {
    name: String,
    settings: Result<UpstreamSettings, String>,
    #[cfg(feature = "redis")]
    server: Option<Result<Arc<dyn Server>, Problem>>,
}

impl UpstreamBuilder {
    /// The most attempts to send, evenly spaced: `"50/s"`, `"600/m"`, `"100/15m"` or a [`Rate`].
    pub fn rate(self, rate: impl fmt::Display) -> Self {
        self.with(|it| {
            let rate =
                rate.to_string().parse::<Rate>().map_err(|error| format!("rate: {error}"))?;
            Ok(UpstreamSettings { rate: Some(rate), ..it })
        })
    }

    /// The most attempts in flight at once.
    pub fn concurrency(self, most: u32) -> Self {
        self.with(|it| match NonZeroU32::new(most) {
            None => Err("concurrency: 0 would never call; give 1 or more, or leave it out".into()),
            concurrency => Ok(UpstreamSettings { concurrency, ..it }),
        })
    }

    /// When the breaker opens and for how long, or `None` for no breaker.
    pub fn breaker(self, breaker: impl Into<Option<BreakerSettings>>) -> Self {
        self.with(|it| Ok(UpstreamSettings { breaker: breaker.into().map(|it| it.0), ..it }))
    }

    /// Shares the rate, what is learned, pauses and the breaker with every process that gives this
    /// Redis URL and the same name.
    ///
    /// A thread of the upstream's own talks to the server, so a call never blocks on the network.
    /// While the server is away each process keeps to the rate divided by the number of processes
    /// last seen. One warning is given for each outage, and sharing resumes by itself.
    #[cfg(feature = "redis")]
    pub fn shared(self, url: impl Into<String>) -> Self {
        Self { server: Some(Redis::new(&url.into()).map(|redis| Arc::new(redis) as _)), ..self }
    }

    /// The same through another server, such as `doggedly_queue::PostgresLimits`.
    #[cfg(feature = "redis")]
    pub fn shared_through(self, server: Arc<dyn Server>) -> Self {
        Self { server: Some(Ok(server)), ..self }
    }

    /// Checks the settings. If the upstream is shared, this blocks while it first connects.
    pub fn build(self) -> Result<Upstream, UpstreamError> {
        let refused = |problem: &dyn fmt::Display| {
            UpstreamError(format!("upstream {}: {problem}", self.name))
        };
        let settings = self.settings.map_err(|problem| refused(&problem))?;
        let guards =
            engine::Upstream::with_settings(&self.name, settings).map_err(|e| refused(&e))?;
        #[cfg(feature = "redis")]
        let server = self.server.transpose().map_err(|it| refused(&format!("shared: {it}")))?;
        Ok(Upstream {
            #[cfg(feature = "redis")]
            shared: server.map(|server| Shared::through(server, &guards)).transpose()?,
            ..guards.into()
        })
    }

    fn with(
        self,
        change: impl FnOnce(UpstreamSettings) -> Result<UpstreamSettings, String>,
    ) -> Self {
        Self { settings: self.settings.and_then(change), ..self }
    }
}

impl fmt::Debug for UpstreamBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The server's URL may hold a password.
        f.debug_struct("UpstreamBuilder")
            .field("name", &self.name)
            .field("settings", &self.settings)
            .finish_non_exhaustive()
    }
}

/// An upstream that cannot be set up as asked. The message names the setting, and no password.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UpstreamError(pub(crate) String);

impl fmt::Display for UpstreamError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for UpstreamError {}
