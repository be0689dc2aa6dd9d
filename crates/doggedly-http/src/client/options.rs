//! Building a client that sends exactly the requests it is given.

use std::path::PathBuf;
use std::time::Duration;

use url::Url;

use super::Tls;

/// Common servers close an idle connection after five seconds. Ours must go first: a request
/// written to a connection that is being closed may have been applied, and cannot be resent.
pub(crate) const IDLE_TIMEOUT: Duration = Duration::from_secs(4);

/// The largest HTTP/2 response head. For HTTP/1.1, hyper's own limit is about the same.
pub(super) const MAX_HEAD_BYTES: u32 = 400 * 1024;

pub(super) const AGENT: &str = concat!("doggedly/", env!("CARGO_PKG_VERSION"));

/// Which way requests leave this machine.
#[derive(Clone, Default)]
pub enum Via {
    /// As `HTTP_PROXY`, `HTTPS_PROXY`, `ALL_PROXY` and `NO_PROXY` say.
    #[default]
    Environment,
    /// Through this proxy and never directly, whatever the environment says.
    Proxy(Url),
    /// Directly, whatever the environment says.
    Direct,
}

/// How to build a client. Clones share their TLS roots, so a client per proxy is cheap.
#[derive(Clone)]
pub struct ClientOptions {
    /// Whom to trust.
    pub tls: Tls,
    /// The proxy, if any.
    pub via: Via,
    /// The time allowed for a connection, its proxy and TLS handshakes included.
    pub connect_timeout: Option<Duration>,
    /// The time allowed until the response head, upload included, then between parts of the body.
    pub read_timeout: Option<Duration>,
    /// Whether to ask for compressed bodies and unpack them.
    pub decompress: bool,
}

impl Default for ClientOptions {
    fn default() -> Self {
        Self {
            tls: Tls::default(),
            via: Via::default(),
            connect_timeout: None,
            read_timeout: None,
            decompress: true,
        }
    }
}

impl ClientOptions {
    /// Builds a client that neither retries nor follows redirects: one call is one request.
    pub fn build(&self) -> Result<reqwest::Client, ClientError> {
        Ok(self.builder()?.build()?)
    }

    /// The same, but each connection is closed after its answer.
    pub(crate) fn build_without_keep_alive(&self) -> Result<reqwest::Client, ClientError> {
        Ok(self.builder()?.pool_max_idle_per_host(0).build()?)
    }

    fn builder(&self) -> Result<reqwest::ClientBuilder, ClientError> {
        let mut builder = reqwest::Client::builder()
            .user_agent(AGENT)
            .tls_backend_preconfigured(self.tls.config())
            .retry(reqwest::retry::never())
            .redirect(reqwest::redirect::Policy::none())
            .referer(false)
            .pool_idle_timeout(IDLE_TIMEOUT)
            .http2_max_header_list_size(MAX_HEAD_BYTES);
        builder = match &self.via {
            Via::Environment => builder,
            Via::Proxy(url) => builder.proxy(reqwest::Proxy::all(url.clone())?),
            Via::Direct => builder.no_proxy(),
        };
        if let Some(timeout) = self.connect_timeout {
            builder = builder.connect_timeout(timeout);
        }
        if let Some(timeout) = self.read_timeout {
            builder = builder.read_timeout(timeout);
        }
        if !self.decompress {
            builder = builder.no_decompression();
        }
        Ok(builder)
    }
}

/// Why a client could not be built.
#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    /// The file of extra certificates cannot be used.
    #[error("{}: {cause}; --cacert takes a PEM file of certificates", path.display())]
    Certificates {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        cause: String,
    },
    /// The HTTP library refused a setting.
    #[error("cannot set up the HTTP client")]
    Build(#[source] reqwest::Error),
}

impl From<reqwest::Error> for ClientError {
    fn from(error: reqwest::Error) -> Self {
        // The URL would be a proxy's, password and all.
        Self::Build(error.without_url())
    }
}
