//! Taking connections from other hosts. No port is open unless this host is in a cluster.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use qyard_model::Refusal;
use qyard_model::cluster::HostRole;
use tokio::net::{TcpListener, TcpStream};

use tokio::task::AbortHandle;
use tokio_rustls::TlsAcceptor;

use super::dial::Io;
use super::trust::{self, Protocol};
use super::{Standing, channel};
use crate::api::{self, Peer};
use crate::site::{Site, locked};

pub(super) const USUAL_PORT: u16 = 7620;
const SHAKE_HANDS_WITHIN: Duration = Duration::from_secs(5);
/// Connections that have not shown a certificate of the cluster, and how long each may stay.
const STRANGERS: (usize, Duration) = (256, Duration::from_secs(10));
const RETRY_EVERY: Duration = Duration::from_secs(2);

pub(super) struct Listening {
    /// What was asked for, which may leave the port open, and what came of it.
    wanted: SocketAddr,
    pub(super) address: SocketAddr,
    task: AbortHandle,
}

impl Drop for Listening {
    fn drop(&mut self) {
        self.task.abort();
    }
}

pub(super) async fn bind(wanted: SocketAddr) -> Result<TcpListener, Refusal> {
    TcpListener::bind(wanted).await.map_err(|error| Refusal::unavailable(format!("cannot listen on {wanted}: {error}")))
}

pub(super) fn begin(site: &Arc<Site>, listener: TcpListener, address: SocketAddr) {
    let task = tokio::spawn(accept_all(site.clone(), listener)).abort_handle();
    *locked(&site.cluster.listening) = Some(Listening { wanted: address, address, task });
}

pub(crate) fn address(site: &Site) -> Option<SocketAddr> {
    locked(&site.cluster.listening).as_ref().map(|listening| listening.address)
}

/// `host.listen` comes first. With the port 0, it keeps the one that other hosts know.
pub(super) fn wanted(site: &Site, standing: &Standing) -> Option<SocketAddr> {
    let known = standing.record.joined.as_ref()?.listen;
    let set = site.setup().config.host.listen.unwrap_or(known);
    Some(if set.port() == 0 { SocketAddr::new(set.ip(), known.port()) } else { set })
}

/// Follows the standing and the configuration.
pub(super) async fn keep_listening(site: Arc<Site>) {
    let (mut standings, mut setups, mut has_failed) =
        (site.cluster.standing.subscribe(), site.setup.subscribe(), false);
    loop {
        let turn = site.cluster.changing.lock().await;
        let wanted = wanted(&site, &site.standing());
        let sign = site.home.cluster_sign();
        let _ = if wanted.is_some() { std::fs::write(sign, "") } else { std::fs::remove_file(sign) };
        if locked(&site.cluster.listening).take_if(|listening| Some(listening.wanted) != wanted).is_some() {
            // Its task lets go of the port when it is next polled.
            tokio::task::yield_now().await;
        }
        let missing = wanted.filter(|_| address(&site).is_none());
        if let Some(wanted) = missing {
            match bind(wanted).await {
                Ok(listener) => begin(&site, listener, wanted),
                Err(refusal) if !has_failed => tracing::error!("{refusal}; it is tried again"),
                Err(_) => {}
            }
        }
        drop(turn);
        has_failed = wanted.is_some() && address(&site).is_none();
        tokio::select! {
            _ = standings.changed() => {}
            _ = setups.changed() => {}
            () = tokio::time::sleep(RETRY_EVERY), if has_failed => {}
        }
    }
}

async fn accept_all(site: Arc<Site>, listener: TcpListener) {
    // Whoever calls a host that is still joining waits in the socket's backlog.
    let _ = site.cluster.standing.subscribe().wait_for(|standing| standing.is_in_cluster()).await.map(drop);
    let mut strangers = VecDeque::<AbortHandle>::new();
    loop {
        match listener.accept().await {
            Ok((tcp, from)) => {
                // The oldest makes way, so that idle connections keep no host out.
                strangers.retain(|stranger| !stranger.is_finished());
                strangers.push_back(tokio::spawn(greet(site.clone(), tcp, from)).abort_handle());
                strangers.drain(..strangers.len().saturating_sub(STRANGERS.0)).for_each(|stranger| stranger.abort());
            }
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

async fn greet(site: Arc<Site>, tcp: TcpStream, from: SocketAddr) {
    let standing = site.standing();
    let Some(tls) = &standing.tls else { return };
    let _ = qyard_host::network::watch_for_silence(&tcp, false);
    let handshake = tokio::time::timeout(SHAKE_HANDS_WITHIN, TlsAcceptor::from(tls.server.clone()).accept(tcp)).await;
    let stream = match handshake.unwrap_or_else(|late| Err(late.into())) {
        Ok(stream) => stream,
        Err(error) => return tracing::warn!("refused a connection from {from}: {error}"),
    };
    let session = stream.get_ref().1;
    let protocol =
        if session.alpn_protocol() == Some(Protocol::Custody.alpn()) { Protocol::Custody } else { Protocol::Http };
    let holder = session.peer_certificates().and_then(|chain| trust::holder(chain.first()?));
    let peer = holder.map_or(Peer::Stranger(from), |(id, role)| Peer::Host { host: id, role, from: Some(from.ip()) });
    if holder.is_some_and(|(id, _)| standing.member(id).is_some()) {
        tokio::spawn(serve(site, Box::new(stream), protocol, peer));
    } else {
        let _ = tokio::time::timeout(STRANGERS.1, serve(site, Box::new(stream), protocol, peer)).await;
    }
}

/// Boxed, as serving a request may connect to this very host.
pub(super) fn serve(
    site: Arc<Site>,
    io: Box<dyn Io>,
    protocol: Protocol,
    peer: Peer,
) -> Pin<Box<dyn Future<Output = ()> + Send>> {
    Box::pin(async move {
        match protocol {
            Protocol::Http => api::serve_host(site, io, peer).await,
            Protocol::Custody => match peer.vouched(&site, HostRole::Full) {
                Ok(home) => channel::attend_home(site, home, io).await,
                Err(refusal) => peer.log_refusal(refusal),
            },
        }
    })
}
