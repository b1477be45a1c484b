//! An offered job on its way: what its home packs, and what a host makes of that before its core is asked.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use qyard_core::Visitor;
use qyard_host::errand::{self, Task};
use qyard_host::machine;
use qyard_host::output::Witness;
use qyard_model::custody::{Manner, Offer};
use qyard_model::ledger::{Job, Payload};
use qyard_model::shepherd::Launch;
use qyard_model::{
    Bytes, Demand, Environment, Extras, FolderId, HostId, Input, Limit, Limits, Measure, Settings, Spec, Stream,
    Travel, UserId, Visit, limits,
};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::io::AsyncReadExt;

use super::errands::{self, Owner};
use super::mapping::Person;
use crate::site::{Site, locked};

/// How long a look at a folder is gone by.
const LOOK_HOLDS: Duration = Duration::from_secs(1);
const LOOK_WITHIN: Duration = Duration::from_secs(3);
/// A mount that hangs is left alone for longer, as each look at it leaves a process behind.
const HUNG_HOLDS: Duration = Duration::from_secs(60);

/// Each look that hangs holds up the connection, so a user has no more than this many at a time.
const MOST_HUNG: usize = 2;
const HUNG: &str = "its file system does not answer";
const OF_EVERY_HOST: [&str; 4] = ["/dev/null", "/dev/stdout", "/dev/stderr", "/dev/fd"];

type Looked = Result<FolderId, String>;
pub(super) type Looks = Mutex<HashMap<(UserId, Bytes), (Instant, Looked)>>;

#[derive(Serialize, Deserialize)]
pub(super) struct Cargo {
    owner: Person,
    priority: i32,
    cpus: u32,
    extras: Extras,
    time_limit: Option<Duration>,
    fingerprint: i64,
    summary: String,
    launch: Launch,
    /// It was submitted on the very host that receives it.
    is_from_here: bool,
}

impl Cargo {
    pub(super) async fn pack(site: &Arc<Site>, to: HostId, offer: &Offer, job: Job, mut launch: Launch) -> Self {
        let (config, spec) = (site.setup().config.clone(), &mut launch.spec);
        let from = spec.travel.as_ref().map_or(HostId::HERE, |travel| travel.source);
        let is_unemptied =
            |stream| spec.empties_common_file(stream) && !Witness::of_emptying(&site.home, job.id, stream).has_seen();
        let empties_first = Stream::BOTH.into_iter().any(is_unemptied);
        let queue = config.queues.get(&job.queue).filter(|_| offer.manner == Manner::Prompt);
        let mut ceilings = Limits::new();
        if let Some(queue) = queue {
            // The cluster queue's defaults count as asked for. Its maximums only bound what the host's queue gives.
            let has_time =
                spec.asked(&job.settings).contains_key(&Measure::Time) || queue.default.contains_key(&Measure::Time);
            let mut asked = Spec::default().asked(&job.settings);
            asked.retain(|measure, _| has_time || *measure != Measure::Time);
            ceilings = queue.limits(&spec.limits);
            let is_asked =
                |limit: &Limit| spec.limits.contains_key(limit) || queue.default.contains_key(&Measure::Limit(*limit));
            (spec.limits, spec.asked) = (ceilings.extract_if(.., |limit, _| is_asked(limit)).collect(), Some(asked));
        }
        let memory_limit = queue.and_then(|queue| queue.memory_limit(&job.settings.demand, spec));
        (spec.mail_to, spec.on_end) = (None, None);
        spec.particulars.iter_mut().for_each(|particulars| particulars.tags.clear());
        spec.particulars.take_if(|particulars| **particulars == Default::default());
        let travel = spec.travel.get_or_insert_default();
        travel.visit = Some(Visit {
            job: job.id,
            queue: queue.map(|queue| queue.name.clone()),
            memory_limit,
            ceilings,
            spooled: [false; 2],
            is_staged: false,
            is_relayed: false,
            empties_first,
        });
        let Settings { priority, demand, time_limit, .. } = job.settings;
        Self {
            owner: Person::of(site, job.owner, job.group).await,
            priority,
            cpus: demand.cpus,
            extras: demand.extras().clone(),
            time_limit,
            fingerprint: job.fingerprint,
            summary: spec.command_line().chars().take(80).collect(),
            launch,
            is_from_here: from == to,
        }
    }
}

/// The first thing that was sent, is in use, and did not survive being read.
fn lost_feature<'a>(sent: &'a Value, read: &Value) -> Option<&'a str> {
    let is_unused = |value: &Value| match value {
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
        _ => [Value::Null, false.into(), 0.into(), "".into()].contains(value),
    };
    sent.as_object()?.iter().find_map(|(name, value)| match read.get(name) {
        Some(read) => lost_feature(value, read),
        None => (!is_unused(value)).then_some(name.as_str()),
    })
}

/// Hosts are upgraded one at a time, and an older one must not drop a part of a job in silence.
fn unpack(sent: &Value) -> Result<Cargo, String> {
    let older = |what| format!("qyard {} there {what}", env!("CARGO_PKG_VERSION"));
    let cargo = Cargo::deserialize(sent).map_err(|error| older(format!("cannot read the job: {error}")))?;
    let read = serde_json::to_value(&cargo).map_err(|error| error.to_string())?;
    lost_feature(sent, &read)
        .map_or(Ok(cargo), |feature| Err(older(format!("lacks the feature {feature}, which the job uses"))))
}

/// The job as this host would run it, or why it cannot.
pub(super) async fn receive(site: &Arc<Site>, home: HostId, sent: &Value) -> Result<Visitor, String> {
    let Cargo { owner, priority, cpus, extras, time_limit, fingerprint, summary, launch, is_from_here } = unpack(sent)?;
    let Launch { mut spec, environment, script, lines } = launch;
    spec.check().and_then(|()| qyard_host::rlimits::check(&spec.limits)).map_err(|refusal| refusal.message)?;
    if cpus == 0
        || time_limit > Some(limits::DURATION)
        || spec.visit().is_none()
        || lines.len() != usize::from(spec.has_lines)
    {
        return Err("the offer makes no sense".into());
    }
    let (account, group) = owner.map(site, home).await.map_err(|refusal| refusal.message)?;
    let is_relayed = spec.input.is_some() && !is_from_here;
    if let Some(Input::Pipe(path) | Input::Terminal(path)) = spec.input.as_mut().filter(|_| is_relayed) {
        *path = new_folder(site, "input")?.join("input").into();
    }
    let mut environment: Vec<_> = environment.entries().map(Bytes::from).collect();
    // A job that submits others finds the daemon of the host that it runs on.
    let home_variable = Bytes([b"QYARD_HOME=", &*Bytes::from(site.home.root().to_owned())].concat());
    environment
        .iter_mut()
        .filter(|entry| entry.starts_with(b"QYARD_HOME="))
        .for_each(|entry| *entry = home_variable.clone());
    let owner = (account.user, group);
    let travel = spec.travel.clone().unwrap_or_default();
    let is_shared = async |path: &Path| {
        is_from_here
            || OF_EVERY_HOST.iter().any(|own| path.starts_with(own))
            || shares(site, owner, &travel, path).await
    };
    let is_staged = travel.has_staging() && !is_shared(spec.folder.as_path()).await;
    let mut spooled = [false; 2];
    for stream in Stream::BOTH {
        if let Some(pattern) = spec.pattern(stream) {
            let is_in_work_folder = is_staged && pattern.0.as_path().is_relative();
            spooled[stream as usize] =
                is_in_work_folder || !is_shared(&spec.folder.as_path().join(pattern.0.as_path())).await;
        }
    }
    if !is_staged {
        look(site, owner, &spec.folder).await.map_err(|why| {
            format!("it lacks the folder {} ({why}); --stage-in would bring the job's files", spec.folder)
        })?;
    }
    let is_brought =
        |program: &&Bytes| is_from_here || (is_staged && program.as_path().starts_with(spec.folder.as_path()));
    if let Some(program) = travel.program.as_ref().filter(|program| !is_brought(program)) {
        look(site, owner, program).await.map_err(|why| format!("it lacks the program {program} ({why})"))?;
    }
    if is_staged {
        move_to_work_folder(site, &mut spec, &mut environment)?;
    }
    let visit = spec.travel.as_mut().and_then(|travel| travel.visit.as_mut()).expect("it was checked");
    (visit.spooled, visit.is_staged, visit.is_relayed) = (spooled, is_staged, is_relayed);
    let (stages_in, copies_files) = (is_staged || is_relayed || visit.empties_first, visit.copies_files());
    let environment = Environment::new(&environment).map_err(|refusal| refusal.message)?;
    let lines = lines.first().map(|line| Bytes([&**line, b"\n"].concat()));
    Ok(Visitor {
        owner: account,
        group,
        settings: Settings { priority, demand: Demand::new(cpus, extras), time_limit, ..Settings::default() },
        fingerprint,
        payload: Payload { key: None, spec, summary, environment, script, lines },
        stages_in,
        copies_files,
    })
}

/// Its name cannot be guessed, or another user could take it first.
fn new_folder(site: &Site, purpose: &str) -> Result<PathBuf, String> {
    let name = format!("qyard-{purpose}-{:x}", machine::random().map_err(|error| error.to_string())?);
    Ok(site.setup().config.host.scratch.as_path().join(name))
}

/// Words of the command that name something staged by its whole path are changed with the folder.
fn move_to_work_folder(site: &Site, spec: &mut Spec, environment: &mut Vec<Bytes>) -> Result<(), String> {
    let work = new_folder(site, "work")?;
    let staged: Vec<_> =
        spec.travel.iter().flat_map(|travel| travel.stage_in.iter().chain(&travel.stage_out)).collect();
    for word in &mut spec.command {
        let within = word.as_path().strip_prefix(spec.folder.as_path()).ok();
        if let Some(within) =
            within.filter(|within| staged.iter().any(|path| within.starts_with(path.0.as_path()) || *path.0 == *b"."))
        {
            *word = work.join(within).into();
        }
    }
    spec.folder = work.into();
    environment.push(Bytes([b"PWD=", &*spec.folder].concat()));
    Ok(())
}

async fn shares(site: &Site, owner: Owner, travel: &Travel, path: &Path) -> bool {
    let Some(landmark) = travel.landmark_of(path) else { return false };
    look(site, owner, &landmark.path).await.is_ok_and(|id| id.is(&landmark.id))
}

async fn look(site: &Site, owner: Owner, folder: &Bytes) -> Looked {
    let key = (owner.0, folder.clone());
    if let Some((_, looked)) = locked(&site.cluster.looks).get(&key).filter(|(until, _)| Instant::now() < *until) {
        return looked.clone();
    }
    let is_hung = |((user, _), (until, looked)): &(&(UserId, Bytes), &(Instant, Looked))| {
        *user == owner.0 && Instant::now() < *until && looked.as_ref().is_err_and(|why| why == HUNG)
    };
    if locked(&site.cluster.looks).iter().filter(is_hung).count() >= MOST_HUNG {
        return Err(HUNG.into());
    }
    let look = async {
        let given = errands::run(site, owner, Task::Look(vec![folder.clone()]), errands::nothing()).await;
        let mut bytes = Vec::new();
        given.map_err(|refusal| refusal.message)?.read_to_end(&mut bytes).await.map_err(|error| error.to_string())?;
        errand::read_look(bytes).map_err(|error| error.to_string())?.pop().unwrap_or(Err("no answer".into()))
    };
    let (looked, holds) = match tokio::time::timeout(LOOK_WITHIN, look).await {
        Ok(looked) => (looked, LOOK_HOLDS),
        Err(_) => (Err(HUNG.into()), HUNG_HOLDS),
    };
    let mut looks = locked(&site.cluster.looks);
    looks.retain(|_, (until, _)| Instant::now() < *until);
    looks.insert(key, (Instant::now() + holds, looked.clone()));
    looked
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::lost_feature;

    #[test]
    fn only_an_unknown_feature_that_is_in_use_stops_a_job() {
        let read = json!({"cpus": 1, "launch": {"spec": {"name": "a"}}});
        let sent = |value| json!({"cpus": 1, "launch": {"spec": {"name": "a", "checkpoint": value}}});
        for unused in [json!(null), json!(false), json!(0), json!([]), json!({})] {
            assert_eq!(lost_feature(&sent(unused), &read), None);
        }
        assert_eq!(lost_feature(&sent(json!("hourly")), &read), Some("checkpoint"));
    }
}
