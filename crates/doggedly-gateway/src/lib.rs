//! A reverse proxy that gives every request the engine: retries, the resend rule and the guards.
//!
//! **This crate is internal to doggedly**, and any release may change it.

mod access;
mod activity;
mod attempt;
mod body;
mod dot_segments;
mod forward;
mod grpc_timeout;
mod headers;
mod identity;
mod location;
mod queue;
mod repeats;
mod reply;
mod route;
mod server;

use std::sync::Arc;
use std::time::Duration;

use doggedly_core::Redactor;
use doggedly_http::client::Log;
use http::{Method, Request, Response, StatusCode};
use hyper::body::Incoming;

use access::Access;
use body::{Held, Room};
use queue::Queue;
use repeats::Repeats;
use reply::Refusal;
pub use route::{Route, RouteSettings};

/// The path at which the gateway says that it is up.
pub const HEALTH: &str = "/_doggedly/health";

/// What bounds the gateway's memory, and its callers' waits.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The most callers that wait for their turn.
    pub queue: usize,
    /// The longest that a caller waits, over all its attempts.
    pub queue_timeout: Duration,
    /// The largest request body that is kept, so that it can be sent again.
    pub replay: usize,
    /// The most callers' connections.
    pub connections: usize,
    /// How long a connection may do nothing, and a caller may keep its request's body waiting.
    pub idle_timeout: Duration,
}

/// The gateway. [`serve`](Self::serve) puts it on a socket.
pub struct Gateway {
    /// The longest prefix comes first.
    routes: Vec<Route>,
    access: Access,
    limits: Limits,
    room: Room,
    queue: Queue,
    repeats: Repeats,
    log: Option<(Log, Redactor)>,
}

impl Gateway {
    /// A gateway to these routes. With a `token`, every caller must show it.
    pub fn new(
        mut routes: Vec<Route>,
        token: Option<&str>,
        limits: Limits,
        log: Option<(Log, Redactor)>,
    ) -> Arc<Self> {
        routes.sort_by_key(|route| std::cmp::Reverse(route.prefix.len()));
        Arc::new(Self {
            routes,
            access: Access::new(token),
            limits,
            room: Room::default(),
            queue: Queue::new(limits),
            repeats: Repeats::default(),
            log,
        })
    }

    /// How many callers are waiting for their turn.
    pub fn waiting(&self) -> usize {
        self.queue.len()
    }

    async fn respond(&self, mut request: Request<Incoming>) -> Response<Held> {
        if request.uri().path() == HEALTH {
            return Response::new(Held::whole("ok\n".into()));
        }
        let is_grpc = headers::is_grpc(request.headers());
        match self.admit(&mut request) {
            Ok((route, url)) => {
                let mut own_origin = location::OwnOrigin::of(&request);
                self.forward(route, url, request, &mut own_origin).await.map(|mut response| {
                    location::rewrite(response.headers_mut(), route, &own_origin);
                    response
                })
            }
            Err(refusal) => Err(refusal),
        }
        .unwrap_or_else(|refusal| refusal.into_response(is_grpc))
    }

    /// The request's route, and its URL there.
    fn admit(&self, request: &mut Request<Incoming>) -> Result<(&Route, String), Refusal> {
        let has_token = self.access.take_token(request.headers_mut())?;
        let path = request.uri().path();
        let Some(route) = self.routes.iter().find(|route| route.matches(path)) else {
            return Err(Refusal::of_request(
                StatusCode::NOT_FOUND,
                "no upstream has this path's prefix",
            ));
        };
        // TRACE would show the caller the credentials that were added.
        let method = request.method();
        if method == Method::CONNECT || (method == Method::TRACE && route.adds_credentials()) {
            return Err(Refusal::of_request(
                StatusCode::METHOD_NOT_ALLOWED,
                "this method is not passed on",
            ));
        }
        if route.adds_credentials() && !has_token {
            access::refuse_browsers(request)?;
        }
        Ok((route, route.url(request.uri())?))
    }
}
