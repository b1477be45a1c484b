//! Reaching another host, and making requests of it. This host reaches itself the same way, without a socket.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::http::{Request, Response, header};
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use qyard_model::{HostId, Refusal, RefusalKind, limits, printable};
use rustls::ClientConfig;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_stream::StreamExt;
use tokio_util::io::{ReaderStream, StreamReader};

use super::trust::{Protocol, server_name};
use super::{failed, listener};
use crate::api::Peer;
use crate::site::{Site, locked};

const CONNECT_WITHIN: Duration = Duration::from_secs(3);
/// Of several addresses, each has this long before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(250);
/// A connection that has been idle for longer may have died unnoticed.
const IDLE_FOR: Duration = Duration::from_secs(2);
const IDLE_PER_HOST: usize = 16;
pub(super) const PIECE_BYTES: usize = 128 << 10;

pub(crate) trait Io: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

pub(crate) type Source = Box<dyn AsyncRead + Send + Unpin>;
/// By this host's id too, as a connection from before it left and joined again has its old certificate.
pub(super) type Pool = Mutex<HashMap<[HostId; 2], Vec<(Instant, SendRequest<Body>)>>>;

pub(crate) fn source_of(body: Body) -> Source {
    Box::new(StreamReader::new(body.into_data_stream().map(|piece| piece.map_err(io::Error::other))))
}

pub(crate) fn body_of(source: impl AsyncRead + Send + 'static) -> Body {
    Body::from_stream(ReaderStream::with_capacity(source, PIECE_BYTES))
}

/// The first address at which the host with that id answers, with its place in the list and what it resolved to.
pub(super) async fn first_of(
    addresses: &[String],
    id: HostId,
    tls: Arc<ClientConfig>,
) -> Result<(Box<dyn Io>, usize, SocketAddr), String> {
    let mut attempts = tokio::task::JoinSet::new();
    for (number, address) in addresses.iter().cloned().enumerate() {
        let connector = TlsConnector::from(tls.clone());
        attempts.spawn(async move {
            tokio::time::sleep(HEAD_START * number as u32).await;
            let connect = async {
                let tcp = TcpStream::connect(&address).await?;
                qyard_host::network::watch_for_silence(&tcp, true)?;
                let reached = tcp.peer_addr()?;
                io::Result::Ok((
                    Box::new(connector.connect(server_name(id), tcp).await?) as Box<dyn Io>,
                    number,
                    reached,
                ))
            };
            let result = tokio::time::timeout(CONNECT_WITHIN, connect).await;
            result
                .unwrap_or_else(|_| Err(io::Error::other("no answer")))
                .map_err(|error| (number, format!("{address}: {error}")))
        });
    }
    let mut failures = Vec::new();
    while let Some(Ok(result)) = attempts.join_next().await {
        match result {
            Ok(connected) => return Ok(connected),
            Err(failure) => failures.push(failure),
        }
    }
    Err(failures
        .into_iter()
        .min()
        .map(|(_, why)| printable(why.as_bytes()).into_owned())
        .unwrap_or("it has no address".into()))
}

pub(super) async fn connect(site: &Arc<Site>, host: HostId, protocol: Protocol) -> Result<Box<dyn Io>, Refusal> {
    if host == HostId::HERE {
        let (near, far) = tokio::io::duplex(PIECE_BYTES);
        tokio::spawn(listener::serve(site.clone(), Box::new(far), protocol, Peer::itself()));
        return Ok(Box::new(near));
    }
    let standing = site.standing();
    let (Some(joined), Some(member), Some(tls)) = (&standing.record.joined, standing.member(host), &standing.tls)
    else {
        return Err(Refusal::not_found(format!("{} is not in the cluster any more", standing.describe(host))));
    };
    let is_head = joined.roster.head == host;
    let mut addresses = if is_head { joined.head_addresses.clone() } else { Vec::new() };
    addresses.extend((!addresses.contains(&member.address)).then(|| member.address.clone()));
    let connected = first_of(&addresses, host, tls.client(protocol)).await.map_err(|why| Refusal {
        kind: RefusalKind::Unreachable,
        message: format!("cannot reach {} {} ({why})", if is_head { "the head," } else { "host" }, member.name),
    });
    connected.map(|(io, ..)| io)
}

pub(super) async fn speak_http(io: Box<dyn Io>) -> Result<SendRequest<Body>, Refusal> {
    let (sender, connection) = http1::handshake(TokioIo::new(io)).await.map_err(failed)?;
    tokio::spawn(connection);
    Ok(sender)
}

/// The innermost, in a few words.
pub(super) fn cause_of(error: &(dyn std::error::Error + 'static)) -> String {
    let cause = std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error);
    let is_end = cause.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::UnexpectedEof);
    if is_end { "the other end closed it".into() } else { cause.to_string() }
}

/// The answer, whatever its status.
pub(crate) async fn send(site: &Arc<Site>, host: HostId, request: Request<Body>) -> Result<Response<Body>, Refusal> {
    let ends = [site.standing().real_id(HostId::HERE), host];
    let idle = locked(&site.cluster.connections).get_mut(&ends).and_then(|idle| {
        idle.retain(|(since, sender)| since.elapsed() < IDLE_FOR && !sender.is_closed());
        Some(idle.remove(idle.iter().rposition(|(_, sender)| sender.is_ready())?).1)
    });
    let mut sender = match idle {
        Some(sender) => sender,
        None => speak_http(connect(site, host, Protocol::Http).await?).await?,
    };
    let response = sender.send_request(request).await.map_err(|error| {
        let cause = cause_of(&error);
        // In TLS 1.3 a client learns only now that its certificate was refused.
        let kind = if cause.contains("fatal alert") { RefusalKind::Forbidden } else { RefusalKind::Interrupted };
        let what = if kind == RefusalKind::Forbidden { "was turned away by" } else { "lost the connection to" };
        Refusal {
            kind,
            message: format!("{} {what} {} ({cause})", site.standing().name, site.standing().describe(host)),
        }
    })?;
    let mut pool = locked(&site.cluster.connections);
    let idle = pool.entry(ends).or_default();
    idle.extend((idle.len() < IDLE_PER_HOST).then(|| (Instant::now(), sender)));
    Ok(response.map(Body::new))
}

/// The content of a good answer, or the refusal.
pub(super) async fn content(response: Response<Body>) -> Result<Body, Refusal> {
    if response.status().is_success() {
        return Ok(response.into_body());
    }
    let refusal: Refusal = parse(response.into_body()).await?;
    Err(Refusal { message: printable(refusal.message.as_bytes()).into_owned(), ..refusal })
}

pub(super) async fn parse<T: DeserializeOwned>(body: Body) -> Result<T, Refusal> {
    serde_json::from_slice(&axum::body::to_bytes(body, limits::MESSAGE_BYTES).await.map_err(failed)?).map_err(failed)
}

pub(super) fn post(target: &str, body: Body) -> Request<Body> {
    Request::post(target).header(header::HOST, "qyard").body(body).expect("the target is sound")
}

pub(super) fn json(value: &impl Serialize) -> Body {
    serde_json::to_vec(value).expect("it can be written as JSON").into()
}

/// With `query` in the target, for a request whose body or answer is a stream.
pub(crate) async fn stream(
    site: &Arc<Site>,
    host: HostId,
    path: &str,
    query: &impl Serialize,
    body: Body,
) -> Result<Body, Refusal> {
    let target = format!("{path}?{}", serde_urlencoded::to_string(query).map_err(failed)?);
    content(send(site, host, post(&target, body)).await?).await
}

pub(crate) async fn call<T: DeserializeOwned>(
    site: &Arc<Site>,
    host: HostId,
    path: &str,
    request: &impl Serialize,
) -> Result<T, Refusal> {
    parse(content(send(site, host, post(path, json(request))).await?).await?).await
}
