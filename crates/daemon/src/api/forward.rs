//! Passing a user's request on to the host that it is for.

use std::sync::Arc;

use axum::body::Body;
use axum::http::{Method, Request, Response};
use qyard_model::api::{HOST_HEADER, QUEUE_HEADER};
use qyard_model::{GroupId, HostId, Refusal, RefusalKind, UserId};

use crate::cluster::dial;
use crate::cluster::mapping::{PERSON_HEADER, Person};
use crate::site::Site;

/// The host that is named, or else the head for all that is about jobs and hosts, unless a queue of this host is named.
pub(super) fn destination<B>(site: &Site, request: &Request<B>) -> Result<HostId, Refusal> {
    let (standing, header) =
        (site.standing(), |name| request.headers().get(name).map(|text| text.to_str().unwrap_or_default()));
    // The rest is between hosts, and a user must not get this one to vouch for it.
    let Some(subject) = request.uri().path().strip_prefix("/v1/") else { return Ok(HostId::HERE) };
    if let Some(name) = header(HOST_HEADER) {
        return standing.find(name);
    }
    let Some(head) = standing.head().filter(|head| *head != HostId::HERE) else { return Ok(HostId::HERE) };
    let is_own_queue = header(QUEUE_HEADER).map(|name| site.setup().config.find_queue(Some(name)).is_ok());
    let is_for_head = match subject.split('/').next() {
        Some("jobs" | "list" | "records" | "control" | "prune" | "wait" | "hosts" | "invitations") => {
            is_own_queue != Some(true)
        }
        Some("config") => request.method() == Method::POST && is_own_queue == Some(false),
        _ => false,
    };
    Ok(if is_for_head { head } else { HostId::HERE })
}

pub(super) async fn pass_on(
    site: &Arc<Site>,
    host: HostId,
    (user, group): (UserId, GroupId),
    mut request: Request<Body>,
) -> Result<Response<Body>, Refusal> {
    let is_named = request.headers().contains_key(HOST_HEADER);
    request.headers_mut().insert(PERSON_HEADER, Person::of(site, user, group).await.to_header());
    dial::send(site, host, request).await.map_err(|mut refusal| {
        if refusal.kind == RefusalKind::Unreachable && !is_named {
            refusal.message +=
                &format!("; running jobs go on, and `--host {}` uses this host's own queues", site.standing().name);
        }
        refusal
    })
}
