//! Taking connections, and keeping any one user from using the daemon up.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::http::{Method, Request, StatusCode, header};
use axum::response::IntoResponse;
use hyper::service::{Service, service_fn};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use qyard_host::socket;
use qyard_model::{HostId, Refusal, limits};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::Semaphore;

use super::{Peer, Rejection, forward};
use crate::cluster::dial::Io;
use crate::site::Site;

/// More of one user's wait their turn. A stream of rows or output no longer counts once it has begun.
const REQUESTS_AT_ONCE: usize = 8;
/// Anybody may send this request, so it is kept small.
const JOIN_BYTES: usize = 4 << 10;
const HEAD_BYTES: usize = 64 << 10;
const TURN_AWAY_WITHIN: Duration = Duration::from_millis(50);

struct Allowance {
    connections: Semaphore,
    requests: Semaphore,
    /// Of the bodies of requests that are under way.
    bytes: Semaphore,
}

/// What the request says that it has, and the most that it may.
pub(super) fn body_size<B>(request: &Request<B>) -> (Option<usize>, usize) {
    let announced = request.headers().get(header::CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse().ok());
    let most = match (request.method(), request.uri().path()) {
        (&Method::GET, _) => 0,
        (_, "/v1/jobs") => limits::REQUEST_BYTES,
        (_, "/peer/join") => JOIN_BYTES,
        _ => limits::COMMAND_REQUEST_BYTES,
    };
    (announced, most)
}

pub(super) async fn accept_all(listener: UnixListener, site: Arc<Site>) {
    let mut allowances = HashMap::new();
    loop {
        let stream = match listener.accept().await {
            Ok((stream, _)) => stream,
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        let peer = socket::peer_and_group(&stream).ok().filter(|(user, _)| site.is_shared || *user == site.owner);
        let Some((user, group)) = peer else { continue };
        let new = || {
            let [connections, requests, bytes] =
                [limits::CONNECTIONS, REQUESTS_AT_ONCE, limits::REQUEST_BYTES].map(Semaphore::new);
            Arc::new(Allowance { connections, requests, bytes })
        };
        let allowance = (user != site.owner).then(|| allowances.entry(user).or_insert_with(new).clone());
        tokio::spawn(serve_user(site.clone(), stream, Peer::User(user, group), allowance));
    }
}

async fn serve_user(site: Arc<Site>, stream: UnixStream, peer: Peer, allowance: Option<Arc<Allowance>>) {
    let allowance = allowance.as_deref();
    let Ok(_counted) = allowance.map(|allowance| allowance.connections.try_acquire()).transpose() else {
        let _ = tokio::time::timeout(TURN_AWAY_WITHIN, turn_away(stream)).await;
        return;
    };
    serve(&site, stream, peer, allowance).await;
}

pub(crate) async fn serve_host(site: Arc<Site>, io: Box<dyn Io>, peer: Peer) {
    serve(&site, io, peer, None).await;
}

async fn serve(site: &Arc<Site>, io: impl Io, peer: Peer, allowance: Option<&Allowance>) {
    let Some(routes) = &site.cluster.router.get().cloned().map(TowerToHyperService::new) else { return };
    let service = service_fn(|mut request: Request<_>| {
        request.extensions_mut().insert(peer);
        let (announced, most) = body_size(&request);
        let answer = async move {
            // What one host has passed on goes no further.
            let Peer::User(user, group) = peer else {
                // A user's own mistakes are no news, nor is output that has gone home already.
                let path = request.uri().path().to_owned();
                let is_routine =
                    !matches!(peer, Peer::Stranger(_)) && (path.starts_with("/v1/") || path == "/peer/output");
                return routes.call(request).await.inspect(|answer| {
                    match (answer.status(), answer.extensions().get::<Refusal>()) {
                        (StatusCode::NOT_FOUND | StatusCode::CONFLICT, _) if is_routine => {}
                        (status, Some(refusal)) if status.is_client_error() => peer.log_refusal(refusal),
                        (status, None) if status.is_client_error() => {
                            peer.log_refusal(format_args!("{path}: {status}"))
                        }
                        _ => {}
                    }
                });
            };
            let answer = match forward::destination(site, &request) {
                Ok(HostId::HERE) => return routes.call(request).await,
                Ok(host) => Box::pin(forward::pass_on(site, host, (user, group), request.map(Body::new))).await,
                Err(refusal) => Err(refusal),
            };
            Ok(answer.unwrap_or_else(|refusal| Rejection(refusal).into_response()))
        };
        async move {
            let Some(Allowance { requests, bytes, .. }) = allowance else { return answer.await };
            let _turn =
                (requests.acquire().await, bytes.acquire_many(announced.unwrap_or(most).min(most) as u32).await);
            answer.await
        }
    });
    let mut http = hyper::server::conn::http1::Builder::new();
    let served =
        http.auto_date_header(false).max_buf_size(HEAD_BYTES).serve_connection(TokioIo::new(io), service).await;
    served.err().filter(hyper::Error::is_parse).into_iter().for_each(|error| peer.log_refusal(error));
}

async fn turn_away(mut stream: UnixStream) -> std::io::Result<()> {
    let message =
        format!("you have {} connections to the daemon, which is the limit; end some commands", limits::CONNECTIONS);
    let body = serde_json::to_string(&Refusal::unavailable(message))?;
    let answer = format!("HTTP/1.1 503 Service Unavailable\r\ncontent-length: {}\r\n\r\n{body}", body.len());
    stream.write_all(answer.as_bytes()).await?;
    // Closed with the request unread, the connection would lose the answer too.
    while stream.read(&mut [0; 4096]).await? > 0 {}
    Ok(())
}
