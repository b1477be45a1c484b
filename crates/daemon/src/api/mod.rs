//! The HTTP API, on the daemon's socket and for other hosts.

mod caller;
mod cluster;
mod config;
mod connections;
mod custody;
mod forward;
mod jobs;
mod output;
mod peer;
mod records;
mod wait;

use std::io;
use std::sync::Arc;

use axum::body::{Body, Bytes};
use axum::extract::{FromRequest, FromRequestParts, Path, Query, Request, State};
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};

use qyard_model::api::Status;
use qyard_model::cluster::HostRole;
use qyard_model::{HostId, Refusal, RefusalKind, Role, Target, limits};
use serde::de::DeserializeOwned;
use tokio::sync::mpsc;

use caller::Caller;
pub(crate) use connections::serve_host;
pub(crate) use peer::{Peer, REVOKED};

use crate::engine::Input;
use crate::site::{Site, blocking};

/// A larger request is parsed off the event loop.
const SMALL_REQUEST_BYTES: usize = 256 << 10;

pub(crate) fn serve(
    listener: std::os::unix::net::UnixListener,
    site: Arc<Site>,
) -> io::Result<impl Future<Output = ()>> {
    listener.set_nonblocking(true)?;
    let listener = tokio::net::UnixListener::from_std(listener)?;

    let router = Router::new()
        .route("/v1/daemon", get(status))
        .route("/v1/daemon/stop", post(stop))
        .route("/v1/config", get(config::document).post(config::change))
        .route("/v1/queues", get(config::queues))
        .route("/v1/jobs", post(jobs::submit))
        .route("/v1/jobs/{id}", get(jobs::show))
        .route("/v1/jobs/{id}/tasks", get(jobs::tasks))
        .route("/v1/jobs/{id}/output", get(output::output))
        .route("/v1/jobs/{id}/why", get(jobs::why))
        .route("/v1/jobs/{id}/script", get(records::script))
        .route("/v1/jobs/{id}/steps", post(records::record_step))
        .route("/v1/records", post(records::records))
        .route("/v1/list", post(jobs::list))
        .route("/v1/control", post(jobs::control))
        .route("/v1/prune", post(jobs::prune))
        .route("/v1/wait", post(wait::wait))
        .route("/v1/cluster", post(cluster::change))
        .route("/v1/invitations", post(cluster::invite))
        .route("/v1/hosts", get(cluster::hosts).post(cluster::change_hosts))
        .route("/peer/join", post(cluster::join))
        .route("/peer/check-in", post(cluster::check_in))
        .route("/peer/leave", post(cluster::leave))
        .route("/peer/transfer", post(custody::transfer))
        .route("/peer/errand", post(custody::errand))
        .route("/peer/why", post(custody::why))
        .route("/peer/output", post(output::of_guest))
        .fallback(async || {
            Rejection(Refusal::not_found(
                "this daemon does not know that request; `qyard daemon stop` lets a newer one start",
            ))
        })
        .with_state(site.clone());
    let _ = site.cluster.router.set(router);
    Ok(connections::accept_all(listener, site))
}

async fn status(State(site): State<Arc<Site>>, caller: Caller) -> Answer<Json<Status>> {
    let (load, setup) = (site.ask(Input::Sync).await?, site.setup());
    Ok(Json(Status {
        pid: std::process::id(),
        version: env!("CARGO_PKG_VERSION").into(),
        host: site.standing().name.clone(),
        cluster: crate::cluster::member::membership(&site),
        home: site.home.root().to_owned().into(),
        log: site.home.daemon_log().into(),
        started_at: site.started_at,
        cpus: setup.capacity.cpus,
        capacity: (*setup.capacity).clone(),
        free: load.free,
        cgroups: site.cgroups.clone(),
        has_nvml: setup.has_nvml(),
        fences_gpus: setup.fences_gpus(&site),
        shared: site.is_shared,
        role: caller.actor.role,
        mail: crate::notices::mail::means(&setup.config.mail),
        cpus_in_use: load.cpus_in_use,
        unfinished_jobs: load.unfinished_jobs,
        keep_seconds: setup.config.keep.as_secs(),
        trouble: load.trouble,
    }))
}

async fn stop(State(site): State<Arc<Site>>, caller: Caller) -> Answer<Json<Status>> {
    caller.require(Role::Owner, "stop the daemon")?;
    let status = status(State(site.clone()), caller).await;
    site.tell(Input::Stop);
    status
}

type Answer<T> = Result<T, Rejection>;

/// A refusal on its way out.
struct Rejection(Refusal);

impl From<Refusal> for Rejection {
    fn from(refusal: Refusal) -> Self {
        Self(refusal)
    }
}

impl IntoResponse for Rejection {
    fn into_response(self) -> Response {
        let status = match self.0.kind {
            RefusalKind::Invalid => StatusCode::BAD_REQUEST,
            RefusalKind::NotFound => StatusCode::NOT_FOUND,
            RefusalKind::Forbidden => StatusCode::FORBIDDEN,
            RefusalKind::Conflict => StatusCode::CONFLICT,
            RefusalKind::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            RefusalKind::Unreachable | RefusalKind::Interrupted => StatusCode::BAD_GATEWAY,
        };
        // The extension is for the log.
        (status, axum::Extension(self.0.clone()), Json(self.0)).into_response()
    }
}

fn malformed(error: impl std::fmt::Display) -> Rejection {
    Rejection(Refusal::invalid(format!("the daemon cannot read the request: {error}")))
}

/// A JSON body.
struct Sent<T>(T);

impl<T: DeserializeOwned + Send + 'static, S: Sync> FromRequest<S> for Sent<T> {
    type Rejection = Rejection;

    async fn from_request(request: Request, _: &S) -> Answer<Self> {
        let (announced, most) = connections::body_size(&request);
        limits::check_size("the request", announced.unwrap_or(0), most)?;
        let body = axum::body::to_bytes(request.into_body(), most).await.map_err(malformed)?;
        let is_small = body.len() <= SMALL_REQUEST_BYTES;
        let parse = move || {
            let values = if is_small { 0 } else { count_values(&body) };
            limits::check_count("the values in the request", values, limits::REQUEST_VALUES)?;
            serde_json::from_slice(&body).map(Self).map_err(malformed)
        };
        if is_small { parse() } else { blocking(parse).await }
    }
}

/// By the commas outside strings, without building any.
fn count_values(json: &[u8]) -> usize {
    let (mut count, mut is_in_string, mut bytes) = (1, false, json.iter());
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => drop(bytes.next()),
            b'"' => is_in_string = !is_in_string,
            b',' if !is_in_string => count += 1,
            _ => {}
        }
    }
    count
}

/// The id in the path, and the query.
struct About<Q>(Target, Q);

impl<Q: DeserializeOwned> FromRequestParts<Arc<Site>> for About<Q> {
    type Rejection = Rejection;

    async fn from_request_parts(parts: &mut Parts, site: &Arc<Site>) -> Answer<Self> {
        let Path(id) = Path::<String>::from_request_parts(parts, site).await.map_err(malformed)?;
        let target = id.parse()?;
        site.standing().check_is_own(target)?;
        Ok(Self(target, Query::try_from_uri(&parts.uri).map_err(malformed)?.0))
    }
}

/// A host of the cluster, whatever its role.
struct FromHost(HostId);

impl FromRequestParts<Arc<Site>> for FromHost {
    type Rejection = Rejection;

    async fn from_request_parts(parts: &mut Parts, site: &Arc<Site>) -> Answer<Self> {
        let peer: Peer = *parts.extensions.get().expect("every request is given its peer");
        Ok(Self(peer.vouched(site, HostRole::Execute)?))
    }
}

/// The sending end of a streamed answer. A slow reader holds up only its own producer.
#[derive(Clone)]
struct Pipe(mpsc::Sender<Result<Bytes, Refusal>>);

impl Pipe {
    async fn send(&self, bytes: Vec<u8>) {
        if !bytes.is_empty() {
            let _ = self.0.send(Ok(bytes.into())).await;
        }
    }
}

/// Runs `produce` until it ends or the client leaves. If it fails the answer is cut short, which
/// the client can tell from a whole one.
fn streamed<F>(content_type: &'static str, produce: impl FnOnce(Pipe) -> F) -> Response
where
    F: Future<Output = Result<(), Refusal>> + Send + 'static,
{
    let (sender, receiver) = mpsc::channel(2);
    let work = produce(Pipe(sender.clone()));
    tokio::spawn(async move {
        tokio::select! {
            () = sender.closed() => {}
            result = work => if let Err(refusal) = result {
                tracing::warn!("an answer was cut short: {refusal}");
                let _ = sender.send(Err(refusal)).await;
            },
        }
    });
    ([(header::CONTENT_TYPE, content_type)], Body::from_stream(tokio_stream::wrappers::ReceiverStream::new(receiver)))
        .into_response()
}

/// A list is read in pages of about this size, so that a slow reader keeps no transaction open.
pub(crate) const PAGE_BYTES: usize = 192 << 10;

const JSON_LINES: &str = "application/x-ndjson";

pub(crate) fn push_line(out: &mut Vec<u8>, value: &impl serde::Serialize) {
    serde_json::to_writer(&mut *out, value).expect("API types can be written as JSON");
    out.push(b'\n');
}
