//! One connection to a mock proxy.

use std::future::pending;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::atomic::Ordering;
use std::sync::{Arc, PoisonError};

use base64::prelude::{BASE64_STANDARD, Engine};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use url::Url;

use super::fleet::{Mode, Shared};

type Client = BufReader<TcpStream>;

pub(super) async fn serve(stream: TcpStream, exit: Arc<Shared>) {
    let mut changes = exit.mode.subscribe();
    let mode = *changes.borrow_and_update();
    let _ = stream.set_nodelay(true);
    let mut client = BufReader::new(stream);
    let talk = async {
        match (mode, client.fill_buf().await?.first()) {
            (Mode::Dead, _) | (_, None) => Ok(()),
            (Mode::Hanging, _) => swallow(&mut client).await,
            (_, Some(5)) => socks(&mut client, &exit, mode).await,
            _ => http(&mut client, &exit, mode).await,
        }
    };
    let changed = tokio::select! {
        _ = talk => false,
        _ = changes.changed() => true,
    };
    if changed && matches!(*changes.borrow(), Mode::Hanging | Mode::Swallowing) {
        let _ = swallow(&mut client).await;
    }
}

async fn swallow(client: &mut Client) -> io::Result<()> {
    tokio::io::copy(client, &mut tokio::io::sink()).await.map(drop)
}

fn admits(exit: &Shared, mode: Mode, login: Option<String>) -> bool {
    let mut seen = exit.logins_seen.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(login) = login.as_ref().filter(|login| !seen.contains(login)) {
        seen.push(login.clone());
    }
    let right = |(user, password): &(String, String)| login == Some(format!("{user}:{password}"));
    mode != Mode::Refusing && exit.login.as_ref().is_none_or(right)
}

/// Connects to loopback only, so that this is never an open proxy. Any name under `.test` is there.
async fn dial(host: &str, port: u16, mode: Mode) -> Option<TcpStream> {
    let local = matches!(host, "localhost" | "127.0.0.1") || host.ends_with(".test");
    if !local || mode == Mode::NoRoute {
        return None;
    }
    let stream = TcpStream::connect(SocketAddr::from((Ipv4Addr::LOCALHOST, port))).await.ok()?;
    stream.set_nodelay(true).ok().map(|()| stream)
}

async fn tunnel(client: &mut Client, mut target: TcpStream, mode: Mode) -> io::Result<()> {
    match mode {
        Mode::Swallowing => swallow(client).await,
        _ => tokio::io::copy_bidirectional(client, &mut target).await.map(drop),
    }
}

struct Head {
    method: String,
    url: Url,
    login: Option<String>,
    length: u64,
    /// The header lines to pass on.
    rest: String,
}

async fn read_head(client: &mut (impl AsyncBufRead + Unpin)) -> Option<Head> {
    let mut lines = client.lines();
    let first = lines.next_line().await.ok()??;
    let mut words = first.split(' ');
    let (method, target) = (words.next()?.to_owned(), words.next()?);
    let url = if method == "CONNECT" { format!("tcp://{target}").parse() } else { target.parse() };
    let mut head = Head { method, url: url.ok()?, login: None, length: 0, rest: String::new() };
    while let Some((name, value)) = lines.next_line().await.ok()??.split_once(": ") {
        if name.eq_ignore_ascii_case("proxy-authorization") {
            head.login =
                String::from_utf8(BASE64_STANDARD.decode(value.strip_prefix("Basic ")?).ok()?).ok();
            continue;
        }
        if name.eq_ignore_ascii_case("content-length") {
            head.length = value.parse().ok()?;
        }
        head.rest += &format!("{name}: {value}\r\n");
    }
    Some(head)
}

async fn http(client: &mut Client, exit: &Shared, mode: Mode) -> io::Result<()> {
    let Some(mut head) = read_head(client).await else {
        return Ok(());
    };
    if !admits(exit, mode, head.login.take()) {
        return refuse(client, "407 Proxy Authentication Required\r\nProxy-Authenticate: Basic")
            .await;
    }
    let (host, port) = (head.url.host_str().unwrap_or_default(), head.url.port().unwrap_or(80));
    let Some(mut target) = dial(host, port, mode).await else {
        return refuse(client, "502 Bad Gateway").await;
    };
    if head.method == "CONNECT" {
        client.write_all(b"HTTP/1.1 200 Connection established\r\n\r\n").await?;
        return tunnel(client, target, mode).await;
    }
    if mode == Mode::Swallowing {
        return swallow(client).await;
    }
    // A client keeps one connection to a proxy for each target, so this one serves all its requests.
    let via = client.get_ref().local_addr()?.port();
    let (from_client, mut to_client) = tokio::io::split(client);
    let mut from_client = BufReader::new(from_client);
    let (mut from_target, mut to_target) = target.split();
    let requests = async {
        loop {
            let Head { method, url, rest, length, .. } = &head;
            let path = &url[url::Position::BeforePath..];
            exit.forwarded.fetch_add(1, Ordering::Relaxed);
            to_target
                .write_all(
                    format!("{method} {path} HTTP/1.1\r\n{rest}Via: 1.1 {via}\r\n\r\n").as_bytes(),
                )
                .await?;
            tokio::io::copy(&mut (&mut from_client).take(*length), &mut to_target).await?;
            match read_head(&mut from_client).await {
                Some(next) => head = next,
                None => break to_target.shutdown().await?,
            }
        }
        pending().await
    };
    tokio::select! {
        ended = requests => ended,
        ended = tokio::io::copy(&mut from_target, &mut to_client) => ended.map(drop),
    }
}

async fn refuse(client: &mut Client, status: &str) -> io::Result<()> {
    let answer = format!("HTTP/1.1 {status}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n");
    client.write_all(answer.as_bytes()).await?;
    // Closing with a body unread would reset the connection, and the answer could be lost.
    swallow(client).await
}

/// RFC 1928, with the login of RFC 1929.
async fn socks(client: &mut Client, exit: &Shared, mode: Mode) -> io::Result<()> {
    client.read_u8().await?;
    if counted(client).await?.contains(&2) {
        client.write_all(&[5, 2]).await?;
        client.read_u8().await?;
        let login = [counted(client).await?, counted(client).await?].join(&b':');
        let admitted = admits(exit, mode, String::from_utf8(login).ok());
        client.write_all(&[1, u8::from(!admitted)]).await?;
        if !admitted {
            return Ok(());
        }
    } else if admits(exit, mode, None) {
        client.write_all(&[5, 0]).await?;
    } else {
        return client.write_all(&[5, 0xff]).await;
    }
    let [.., address_type] = client.read_u32().await?.to_be_bytes();
    let host = match address_type {
        1 => Ipv4Addr::from(client.read_u32().await?).to_string(),
        3 => String::from_utf8_lossy(&counted(client).await?).into_owned(),
        _ => return Ok(()),
    };
    let target = dial(&host, client.read_u16().await?, mode).await;
    let host_unreachable = if target.is_some() { 0 } else { 4 };
    client.write_all(&[5, host_unreachable, 0, 1, 0, 0, 0, 0, 0, 0]).await?;
    match target {
        Some(target) => tunnel(client, target, mode).await,
        None => Ok(()),
    }
}

/// A length byte, and that many bytes.
async fn counted(client: &mut Client) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; client.read_u8().await?.into()];
    client.read_exact(&mut bytes).await?;
    Ok(bytes)
}
