//! Jobs as records, their scripts, and the steps that they report.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::Response;
use qyard_model::api::{RecordQuery, StepRow};
use qyard_model::{Bytes, Refusal, Role, limits};
use qyard_store::Reader;

use super::jobs::NoQuery;
use super::{About, Answer, Caller, JSON_LINES, Sent, streamed};
use crate::engine::Input;
use crate::site::Site;
use crate::views::records::Cursor;
use crate::views::{Subject, Viewer};

pub(super) async fn records(
    State(site): State<Arc<Site>>,
    caller: Caller,
    Sent(mut query): Sent<RecordQuery>,
) -> Answer<Response> {
    let mut chosen = caller.choose_to_list(&site, std::mem::take(&mut query.jobs)).await?;
    // The cursor makes ranges of its own, of which one with a single job would count as naming it.
    chosen.filter.any_owner_by_id &= !chosen.ids.is_empty();
    let asked = Arc::new((chosen, query));
    let next_page = move |site: &Site, reader: &Reader, cursor: Option<Cursor>| {
        let (chosen, query) = &*asked;
        let start = || Cursor::new(reader, reader.select(chosen.actor.account.user, &chosen.ids)?, query);
        let mut cursor = cursor.map_or_else(start, Ok)?;
        Ok((cursor.page(&Viewer::new(site, &chosen.actor), reader, (&chosen.filter, query))?, cursor))
    };
    let first_page = next_page.clone();
    let (mut page, mut cursor) = site.read(move |site, reader| first_page(site, reader, None)).await?;
    Ok(streamed(JSON_LINES, |pipe| async move {
        while !cursor.is_at_end() {
            let next_page = next_page.clone();
            let next = site.read_committed(move |site, reader| next_page(site, reader, Some(cursor)));
            (page, cursor) = tokio::join!(next, pipe.send(page)).0?;
        }
        pipe.send(page).await;
        Ok(())
    }))
}

pub(super) async fn script(
    State(site): State<Arc<Site>>,
    caller: Caller,
    About(target, NoQuery {}): About<NoQuery>,
) -> Answer<Json<Bytes>> {
    let script = site.read(move |site, reader| {
        let (job, _) = reader.resolve(caller.user(), target)?;
        if !caller.actor.may(Role::Manager, Subject::read(site, reader, job)?.job.owner) {
            return Err(Refusal::forbidden(format!(
                "job {job} is another user's, so its script is not for you to read"
            )));
        }
        reader.script(job)?.ok_or_else(|| Refusal::not_found(format!("job {job} has no copied script")))
    });
    Ok(Json(script.await?))
}

pub(super) async fn record_step(
    State(site): State<Arc<Site>>,
    caller: Caller,
    About(target, NoQuery {}): About<NoQuery>,
    Sent(mut step): Sent<StepRow>,
) -> Answer<Json<()>> {
    limits::check_count("the steps", step.number as usize + 1, limits::STEPS as usize)?;
    limits::check_size("the name", step.name.len(), limits::NAME_BYTES)?;
    step.name = qyard_model::printable(step.name.as_bytes()).into();
    Ok(Json(site.ask(|reply| Input::Step(Box::new((caller.user(), target, step)), reply)).await?))
}
