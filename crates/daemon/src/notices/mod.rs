//! Delivering the notices that the core has left in the store.

mod command;
pub(crate) mod mail;

use std::sync::Arc;

use qyard_model::api::EventKind;
use qyard_model::ledger::Change;
use qyard_model::{Channel, JobId, Notice, Time};

use crate::engine::Input;
use crate::site::Site;

const PAGE: u32 = 256;

/// Both sleep until a commit has left them something.
pub(crate) fn deliver(site: &Arc<Site>) {
    tokio::spawn(mail::send_all(site.clone(), site.notices.subscribe()));
    tokio::spawn(command::run_all(site.clone(), site.notices.subscribe()));
}

/// The next few after the one with that number, which then moves on past them.
async fn next_page(site: &Arc<Site>, channel: Channel, after: &mut i64) -> Option<Vec<(i64, Notice)>> {
    let from = *after;
    let page = site.read_committed(move |_, reader| Ok(reader.notices(channel, from, PAGE)?)).await;
    let page = page.inspect_err(|refusal| tracing::warn!("{refusal}")).ok()?;
    *after = page.last()?.0;
    Some(page)
}

/// Its owner finds it in the job's timeline.
fn note_failure(site: &Site, job: JobId, kind: EventKind, cause: &str) {
    let cause: String = qyard_model::printable(cause.as_bytes()).chars().take(300).collect();
    tracing::warn!(job = job.0, "{kind}: {cause}");
    site.tell(Input::Note(Box::new(Change::Event { job, at: Time::now(), kind, tasks: None, detail: Some(cause) })));
}
