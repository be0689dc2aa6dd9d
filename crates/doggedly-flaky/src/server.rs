//! The server's handle and its thread.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use serde::Serialize;
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::oneshot;

use crate::behaviour::Behaviour;
use crate::{Config, Reply, Seen, Stats, connection};

#[derive(Debug, Default, Serialize)]
pub(crate) struct Origins {
    pub(crate) url: String,
    pub(crate) other: String,
    pub(crate) closed: String,
}

impl Origins {
    pub(crate) fn fill(&self, text: &str) -> String {
        text.replace("{self}", &self.url)
            .replace("{other}", &self.other)
            .replace("{closed}", &self.closed)
    }
}

/// What the handle and the connections share.
#[derive(Default)]
pub(crate) struct Shared {
    behaviour: Mutex<Behaviour>,
    accepted: AtomicU64,
    pub(crate) origins: Origins,
    #[cfg(feature = "tls")]
    pub(crate) tls: Option<crate::tls::Identity>,
}

impl Shared {
    pub(crate) fn behaviour(&self) -> MutexGuard<'_, Behaviour> {
        self.behaviour.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A running server, which stops when dropped. Starting one panics if loopback has no free port.
pub struct Server {
    pub(crate) shared: Arc<Shared>,
    address: SocketAddr,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
    /// Bound but not listening: connections are refused, and nobody else can take the port.
    _closed: TcpSocket,
}

impl Server {
    /// Starts a healthy server.
    pub fn start() -> Self {
        Self::with(Config::default())
    }

    /// Starts a server of this character.
    pub fn with(config: Config) -> Self {
        Self::launch("http", Shared::default(), config).expect("a free port on loopback")
    }

    /// Starts an HTTPS server, which only clients given [`Server::ca_pem`] trust.
    #[cfg(feature = "tls")]
    pub fn tls(config: Config) -> Self {
        let identity = crate::tls::Identity::new().expect("a throwaway certificate");
        let shared = Shared { tls: Some(identity), ..Shared::default() };
        Self::launch("https", shared, config).expect("a free port on loopback")
    }

    /// The certificate of the authority behind a [`Server::tls`]; empty for any other.
    #[cfg(feature = "tls")]
    pub fn ca_pem(&self) -> &str {
        self.shared.tls.as_ref().map_or("", |identity| &identity.ca_pem)
    }

    fn launch(scheme: &str, mut shared: Shared, config: Config) -> std::io::Result<Self> {
        let bind = || {
            let socket = TcpSocket::new_v4()?;
            socket.bind((Ipv4Addr::LOCALHOST, 0).into()).map(|()| socket)
        };
        let (main, other, closed) = (bind()?, bind()?, bind()?);
        let address = main.local_addr()?;
        shared.origins = Origins {
            url: format!("{scheme}://{address}"),
            other: format!("{scheme}://{}", other.local_addr()?),
            closed: format!("{scheme}://{}", closed.local_addr()?),
        };
        shared.behaviour().configure(config);
        let shared = Arc::new(shared);

        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        for socket in [main, other] {
            let _inside = runtime.enter();
            runtime.spawn(accept(socket.listen(4096)?, shared.clone()));
        }
        let (stop, stopped) = oneshot::channel();
        let thread = std::thread::Builder::new().name("flaky".into()).spawn(move || {
            let _ = runtime.block_on(stopped);
        })?;
        Ok(Self { shared, address, running: Some((stop, thread)), _closed: closed })
    }

    /// The address it listens on.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The URL of a path, which starts with `/`.
    pub fn url(&self, path: &str) -> String {
        format!("{}{path}", self.shared.origins.url)
    }

    /// The same path under a second origin, with the same scripts and log.
    pub fn other_url(&self, path: &str) -> String {
        format!("{}{path}", self.shared.origins.other)
    }

    /// A URL where connections are refused.
    pub fn closed_url(&self, path: &str) -> String {
        format!("{}{path}", self.shared.origins.closed)
    }

    /// Replaces the configuration, scripts included, and keeps the log.
    pub fn configure(&self, config: Config) {
        self.shared.behaviour().configure(config);
    }

    /// Answers a path, or a path and query, with these replies or statuses in order; the last one
    /// repeats. Returns its URL.
    pub fn script(
        &self,
        path: &str,
        replies: impl IntoIterator<Item = impl Into<Reply>>,
    ) -> String {
        let replies = replies.into_iter().map(Into::into).collect();
        self.shared.behaviour().script(path.to_owned(), replies);
        self.url(path)
    }

    /// Lets a function answer requests that have no script; `None` leaves one to the configuration.
    /// It runs on the server's thread and must not call the server's methods.
    pub fn handle(&self, handler: impl FnMut(&Seen) -> Option<Reply> + Send + 'static) {
        self.shared.behaviour().handler = Some(Box::new(handler));
    }

    /// Every request so far, oldest first.
    pub fn log(&self) -> Vec<Seen> {
        self.shared.behaviour().log.clone()
    }

    /// The requests for a path, or a path and query.
    pub fn requests(&self, path: &str) -> Vec<Seen> {
        self.shared.behaviour().requests(path)
    }

    /// Counts over all requests.
    pub fn stats(&self) -> Stats {
        self.shared.behaviour().stats.clone()
    }

    /// Forgets the log and the counts.
    pub fn clear(&self) {
        self.shared.behaviour().clear();
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

async fn accept(listener: TcpListener, shared: Arc<Shared>) {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                let number = shared.accepted.fetch_add(1, Ordering::Relaxed) + 1;
                tokio::spawn(connection::serve(stream, number, shared.clone()));
            }
            // Out of file descriptors: let some connections close.
            Err(_) => tokio::time::sleep(Duration::from_millis(10)).await,
        }
    }
}
