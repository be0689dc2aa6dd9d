//! Testing an exit without spending a request: log in, ask for a connection to the target, hang up.

use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout_at};
use tokio_socks::Error as SocksError;
use tokio_socks::tcp::Socks5Stream;

use crate::proxy::address::{Proxy, Scheme};
use crate::proxy::roster::{Target, Tested, Trouble};

pub(super) async fn test(proxy: &Proxy, target: Option<&Target>, limit: Duration) -> Tested {
    let deadline = Instant::now() + limit.min(Duration::from_secs(3600));
    let address = format!("{}:{}", proxy.host, proxy.port);
    let Ok(Ok(stream)) = timeout_at(deadline, TcpStream::connect(address)).await else {
        return Tested::Failed(Trouble::Unreachable);
    };
    let handshake = async {
        match (proxy.scheme, target) {
            (Scheme::Https, _) | (_, None) => Tested::Alive,
            (Scheme::Http, Some(target)) => connect(stream, proxy, target).await,
            (Scheme::Socks5 | Scheme::Socks5h, Some(target)) => socks(stream, proxy, target).await,
        }
    };
    timeout_at(deadline, handshake).await.unwrap_or(Tested::Failed(Trouble::Silent))
}

/// HTTP clients do not tell with which status a CONNECT was refused, and here it decides.
async fn connect(mut stream: TcpStream, proxy: &Proxy, target: &Target) -> Tested {
    let authority = format!("{}:{}", target.host, target.port);
    let login = proxy
        .login
        .as_ref()
        .map(|login| format!("Proxy-Authorization: Basic {}\r\n", login.basic()));
    let request = format!(
        "CONNECT {authority} HTTP/1.1\r\nHost: {authority}\r\n{}\r\n",
        login.unwrap_or_default()
    );
    let mut start = [0; b"HTTP/1.1 200".len()];
    let whole = stream.write_all(request.as_bytes()).await.is_ok()
        && stream.read_exact(&mut start).await.is_ok();
    let status = start
        .strip_prefix(b"HTTP/1.")
        .and_then(|rest| http::StatusCode::from_bytes(&rest[2..]).ok());
    match status.filter(|_| whole).map(|status| status.as_u16()) {
        None => Tested::Failed(Trouble::Broken),
        Some(200..300) => Tested::Open,
        // tinyproxy 1.11 answers a wrong password with 401.
        Some(401 | 407) => Tested::Failed(Trouble::Login),
        Some(429 | 500 | 502..) => Tested::Failed(Trouble::NoRoute),
        // Many proxies tunnel to port 443 only, and a plain request needs no tunnel.
        Some(_) if !target.tls => Tested::Alive,
        Some(_) => Tested::Failed(Trouble::Forbidden),
    }
}

async fn socks(stream: TcpStream, proxy: &Proxy, target: &Target) -> Tested {
    let target = (target.host.trim_matches(['[', ']']), target.port);
    let opened = match &proxy.login {
        Some(login) => {
            Socks5Stream::connect_with_password_and_socket(
                stream,
                target,
                &login.user,
                &login.password,
            )
            .await
        }
        None => Socks5Stream::connect_with_socket(stream, target).await,
    };
    match opened {
        Ok(_) => Tested::Open,
        // An empty password, or a name too long: this library will not ask, though a client may.
        Err(SocksError::InvalidAuthValues(_) | SocksError::InvalidTargetAddress(_)) => {
            Tested::Alive
        }
        Err(
            SocksError::PasswordAuthFailure(_)
            | SocksError::NoAcceptableAuthMethods
            | SocksError::AuthorizationRequired,
        ) => Tested::Failed(Trouble::Login),
        Err(SocksError::ConnectionNotAllowedByRuleset) => Tested::Failed(Trouble::Forbidden),
        Err(SocksError::Io(_) | SocksError::InvalidResponseVersion) => {
            Tested::Failed(Trouble::Broken)
        }
        Err(_) => Tested::Failed(Trouble::NoRoute),
    }
}
