//! Reading and changing the configuration.

use std::collections::BTreeSet;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use qyard_model::api::{QueueRow, Reconfiguration, Reconfigured};
use qyard_model::config::{Difference, Document, Edit, Problem, Section, items, role_to_set};
use qyard_model::{Refusal, Role, limits};

use super::{Answer, Caller, Sent};
use crate::engine::Input;
use crate::setup::{self, Setup};
use crate::site::{Site, blocking};

pub(super) async fn document(State(site): State<Arc<Site>>, _: Caller) -> Json<Document> {
    Json(site.setup().record.document())
}

pub(super) async fn change(
    State(site): State<Arc<Site>>,
    caller: Caller,
    Sent(request): Sent<Reconfiguration>,
) -> Answer<Json<Reconfigured>> {
    caller.require(Role::Operator, "change queues or the configuration")?;
    let is_switch = |(_, edit): &(_, Edit)| matches!(edit, Edit::Set(key, _) if role_to_set(key) == Role::Operator);
    if request.replace.is_some() || !request.edits.iter().all(is_switch) {
        caller.require(Role::Manager, "do more than open, close, pause and resume queues")?;
    }
    limits::check_count("the edits", request.edits.len(), limits::QUEUES)?;
    // A task of its own, which goes on to the commit even if the caller hangs up.
    let result = tokio::spawn(async move { reconfigure(&site, &caller, request).await }).await;
    Ok(Json(result.expect("it neither panics nor is cancelled")?))
}

pub(super) async fn reconfigure(
    site: &Arc<Site>,
    caller: &Caller,
    request: Reconfiguration,
) -> Result<Reconfigured, Refusal> {
    let _turn = site.reconfiguring.lock().await;
    let old = site.setup();
    let before = old.record.document();
    let mut named: BTreeSet<_> = request.replace.iter().flat_map(|new| new.site.keys().cloned()).collect();
    let mut after = request.replace.unwrap_or_else(|| before.clone());
    for (section, edit) in request.edits {
        let section = match (section, &edit) {
            (Section::Queue(name), edit) if *edit != Edit::Create && !after.queues.contains_key(&name) => {
                Section::Queue(old.config.queue_names.name(old.config.find_queue(Some(&name))?).into())
            }
            (section, _) => section,
        };
        named.extend(after.edit(&section, &edit)?.filter(|_| section == Section::Site));
    }
    limits::check_size("the configuration", after.bytes(), limits::CONFIG_BYTES)?;

    let mut result = Reconfigured { differences: before.differences_to(&after), ..Reconfigured::default() };
    for difference in &result.differences {
        // Whoever may delete a queue may take root's programs with it.
        let is_gone_whole = after.table(&difference.section).is_none();
        match difference.key.as_deref().filter(|_| !is_gone_whole) {
            Some(key) => {
                caller.require(role_to_set(key), &format!("change {}", qyard_model::printable(key.as_bytes())))?
            }
            None => caller.require(Role::Manager, "create or delete a queue or a complex")?,
        }
    }
    let places_jobs = after.queues.values().any(|queue| queue.contains_key("hosts"));
    for Difference { section, key, .. } in
        result.differences.iter().filter(|it| it.new.is_some() && site.standing().suffix.is_some())
    {
        let is_of_head =
            |key: &&str| key.starts_with("cluster.") && !(places_jobs && key.starts_with("cluster.resource."));
        let standing = site.standing();
        let head = standing.head().and_then(|head| standing.name_of(head)).unwrap_or_default();
        let problem =
            |key| Problem::new(section, Some(key), format!("it is a setting of the head, so add --host {head}"));
        result.problems.extend(key.as_deref().filter(is_of_head).map(problem));
    }
    let is_shared = site.is_shared;
    let mut result = blocking(move || (setup::check(&mut result, is_shared), result).1).await;
    match Setup::new(old.record.with_document(after, &named), &site.home, Some(&old)).await {
        Err(problems) => result.problems.extend(problems),
        Ok(new) => {
            let known = BTreeSet::from_iter(old.doubts());
            result.warnings.extend(new.doubts().into_iter().filter(|warning| !known.contains(warning)));
            let (setup, is_trial) = (Arc::new(new), request.dry_run || !result.problems.is_empty());
            result.problems.extend(site.ask(|reply| Input::Configure { setup, is_trial, reply }).await?);
        }
    }
    result.warnings.extend(unknown_hosts(site, &result.differences));
    for difference in result.differences.iter().filter(|_| !request.dry_run && result.problems.is_empty()) {
        tracing::info!(by = caller.actor.account.name, "configured: {difference}");
    }
    Ok(result)
}

/// They may yet join, so it is no problem.
fn unknown_hosts(site: &Site, differences: &[Difference]) -> Vec<String> {
    let standing = site.standing();
    let named = differences.iter().flat_map(|Difference { key, new, .. }| {
        items(new.as_deref().unwrap_or_default()).filter_map(move |item| match key.as_deref()? {
            "destinations" => Some(item.split_once('@')?.1),
            "hosts" | "deliver-to" | "machine-group" => {
                Some(item).filter(|item| *item != "*" && !item.eq_ignore_ascii_case("all"))
            }
            _ => None,
        })
    });
    let unknown: BTreeSet<_> = named.filter(|name| standing.find(name).is_err()).collect();
    unknown
        .into_iter()
        .take(10)
        .map(|name| format!("there is no host {} so far", qyard_model::printable(name.as_bytes())))
        .collect()
}

pub(super) async fn queues(State(site): State<Arc<Site>>, caller: Caller) -> Answer<Json<Vec<QueueRow>>> {
    let mut standings = site.ask(|reply| Input::Queues(caller.user(), caller.group, reply)).await?;
    let setup = site.setup();
    let (config, mut document) = (&setup.config, setup.record.document());
    let rows = config.queues.iter().map(|(id, queue)| {
        let (load, limits) = standings.remove(id).unwrap_or_default();
        let settings = document.queues.remove(&queue.name).unwrap_or_default();
        QueueRow {
            name: queue.name.clone(),
            aliases: settings.get("aliases").into_iter().flat_map(|list| items(list)).map(Into::into).collect(),
            is_default: config.default_queue == Some(*id),
            is_pipe: queue.pipe.is_some(),
            host: None,
            open: !queue.is_closed,
            paused: queue.is_paused,
            priority: queue.priority,
            allowed: queue.check_access(&caller.actor.account).is_ok(),
            load,
            settings,
            limits,
        }
    });
    let mut rows: Vec<_> = rows.collect();
    rows.sort_by(|a, b| (b.priority, &a.name).cmp(&(a.priority, &b.name)));
    Ok(Json(rows))
}
