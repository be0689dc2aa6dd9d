//! The client for requests that need no proxy: hyper's own, which reqwest is built on.
//!
//! reqwest's layers for redirects and retries cost a quarter of a request's time even when they
//! are switched off, and in a batch that time is the limit.

use std::error::Error;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use doggedly::http::{Stage, transport_failure};
use doggedly_core::Failure;
use http::header::{ACCEPT, HOST, USER_AGENT};
use http::uri::Scheme;
use http::{HeaderValue, Request, Response, Uri};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper_rustls::HttpsConnector;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::{self, Client};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use tower_http::decompression::Decompression;
use tower_service::Service;

use super::ClientOptions;
use super::options::{AGENT, IDLE_TIMEOUT, MAX_HEAD_BYTES};

const TCP_KEEPALIVE: Duration = Duration::from_secs(15);

/// An error of either client.
pub type AnyError = Box<dyn Error + Send + Sync>;
/// An answer of either client, whose body is still to be read.
pub type Answer = Response<UnsyncBoxBody<Bytes, AnyError>>;

/// Sends what the client of [`ClientOptions::build`] would, but never through a proxy.
pub struct DirectClient(Client<Connector, Full<Bytes>>);

impl DirectClient {
    /// Of the options, only `tls` and `connect_timeout` apply.
    pub fn new(options: &ClientOptions, keep_alive: bool) -> Self {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_keepalive(Some(TCP_KEEPALIVE));
        // This one is shared out among a host's addresses, so that each gets its turn.
        tcp.set_connect_timeout(options.connect_timeout);
        let connector = Connector {
            inner: Arc::new((tcp, options.tls.config()).into()),
            timeout: options.connect_timeout.unwrap_or(Duration::MAX),
        };
        let client = Client::builder(TokioExecutor::new())
            .timer(TokioTimer::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_TIMEOUT)
            .pool_max_idle_per_host(if keep_alive { usize::MAX } else { 0 })
            .http2_max_header_list_size(MAX_HEAD_BYTES)
            .build(connector);
        Self(client)
    }

    pub fn send(
        &self,
        mut request: Request<Full<Bytes>>,
    ) -> impl Future<Output = Result<Answer, AnyError>> {
        // hyper would format this anew for each request. Over TLS it must, as HTTP/2 has no such header.
        let host =
            request.uri().authority().filter(|_| request.uri().scheme() == Some(&Scheme::HTTP));
        if let Some(host) = host.and_then(|host| HeaderValue::from_str(host.as_str()).ok()) {
            request.headers_mut().entry(HOST).or_insert(host);
        }
        let headers = request.headers_mut();
        headers.entry(USER_AGENT).or_insert(const { HeaderValue::from_static(AGENT) });
        headers.entry(ACCEPT).or_insert(const { HeaderValue::from_static("*/*") });
        let answer = Decompression::new(&self.0).call(request);
        async { Ok(answer.await?.map(BodyExt::boxed_unsync)) }
    }
}

/// Puts one limit on the lookup, the connection and the TLS handshake together.
#[derive(Clone)]
struct Connector {
    inner: Arc<HttpsConnector<HttpConnector>>,
    timeout: Duration,
}

impl Service<Uri> for Connector {
    type Response = <HttpsConnector<HttpConnector> as Service<Uri>>::Response;
    type Error = AnyError;
    type Future = Pin<Box<dyn Future<Output = Result<Self::Response, AnyError>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), AnyError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        let connecting =
            tokio::time::timeout(self.timeout, HttpsConnector::clone(&self.inner).call(uri));
        Box::pin(async { connecting.await.map_err(|_| io::Error::from(io::ErrorKind::TimedOut))? })
    }
}

/// What an error of either client shows.
pub fn failure(error: &AnyError) -> Failure {
    if let Some(error) = error.downcast_ref() {
        return doggedly::reqwest::failure(error);
    }
    let stage = match error.downcast_ref::<legacy::Error>() {
        Some(error) if error.is_connect() => Stage::Connecting,
        Some(_) => Stage::Sending,
        None => Stage::Reading,
    };
    transport_failure(stage, &**error)
}
