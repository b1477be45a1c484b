//! `sinfo`.

use std::collections::BTreeMap;
use std::rc::Rc;

use anyhow::Result;
use qyard_frontend::Session;
use qyard_host::machine::Vitals;
use qyard_model::api::{HostRow, HostStanding, HostState, QueueRow};
use qyard_model::{Bytes, Measure};

use super::columns::{self, Field, Fields, Format, fields};
use super::values::short_duration;
use super::{COMMON, VERSION, hostlist, job};
use crate::ExitStatus;
use crate::options::{Given, Syntax, Table, acts, refused};
use crate::site::{Site, amount};

const OPTIONS: Table = Table(
    Syntax::Mixed,
    &[
        &[
            acts("-p --partition NAMES", "only these queues"),
            acts("-n --nodes HOSTS", "only these hosts"),
            acts("-t --states STATES", "only hosts that are idle, mixed, allocated, draining, drained or down"),
            acts("-r --responding", "only hosts that answer"),
            acts("-d --dead", "only those that do not"),
            acts("-N --Node", "a line for each host"),
            acts("-s --summarize", "a line for each queue"),
            acts("-R --list-reasons", "why hosts are not up"),
            acts("-l --long", "more fields"),
            acts("-o --format FORMAT", "such as '%P %D %C'"),
            acts("-O --Format FIELDS", "such as partition,nodelist:30"),
            acts("-S --sort FIELDS", "such as P,-t"),
            acts("-h --noheader", "no titles"),
            acts("-i --iterate SECONDS", "again and again"),
            acts("-a --all -e --exact --hide --local --noconvert", "as it always is"),
            refused("--json --yaml", "`qyard hosts --json` prints JSON"),
            refused("-T --reservation", "it has no reservations"),
        ],
        COMMON,
    ],
);

/// Hosts of a queue that look alike.
struct Group {
    queue: Rc<QueueRow>,
    /// Never empty.
    hosts: Vec<HostRow>,
    vitals: Option<Vitals>,
}

/// In full, and in short.
pub(super) fn host_state(host: &HostStanding) -> (&'static str, &'static str) {
    match (host.state, host.cpus_in_use) {
        (HostState::Unreachable, _) => ("down*", "down*"),
        (HostState::Draining, 0) => ("drained", "drain"),
        (HostState::Draining, _) => ("draining", "drng"),
        (HostState::Up, 0) => ("idle", "idle"),
        (HostState::Up, used) if used < host.capacity.cpus => ("mixed", "mix"),
        (HostState::Up, _) => ("allocated", "alloc"),
    }
}

pub(super) fn queue_state(queue: &QueueRow) -> &'static str {
    match (queue.open, queue.paused) {
        (true, false) => "up",
        (true, true) => "down",
        (false, false) => "drain",
        (false, true) => "inactive",
    }
}

fn listed(items: impl Iterator<Item = String>) -> String {
    items.reduce(|list, next| format!("{list},{next}")).unwrap_or("(null)".into())
}

pub(super) fn features(host: &HostStanding) -> String {
    listed(host.capacity.classes.iter().cloned())
}

pub(super) fn generic_resources(host: &HostStanding) -> String {
    let gpus = Some(host.capacity.gpus.len()).filter(|count| *count > 0).map(|count| format!("gpu:{count}"));
    listed(gpus.into_iter().chain(host.capacity.resources.iter().map(|(name, count)| format!("{name}:{count}"))))
}

impl Group {
    fn host(&self) -> &HostStanding {
        &self.hosts[0].standing
    }

    /// Allocated, idle, other and all, with `counts` giving a host's first and last.
    fn tally(&self, counts: impl Fn(&HostStanding) -> (u32, u32)) -> [u32; 4] {
        self.hosts.iter().fold([0; 4], |[used, idle, other, all], HostRow { standing, .. }| {
            let (busy, whole) = counts(standing);
            let (rest, is_up) = (whole.saturating_sub(busy), standing.state == HostState::Up);
            [used + busy, idle + if is_up { rest } else { 0 }, other + if is_up { 0 } else { rest }, all + whole]
        })
    }

    fn time(&self, kind: &str, absent: &str) -> String {
        amount(&self.queue, kind, Measure::Time).map_or(absent.into(), |millis| short_duration(millis.div_ceil(1000)))
    }
}

fn slashed(counts: &[u32]) -> String {
    counts.iter().map(u32::to_string).collect::<Vec<_>>().join("/")
}

static FIELDS: Fields<Group> = &[ALIKE, SUMMED];

/// Hosts share a line where all of these that are shown are the same.
static ALIKE: &[Field<Group>] = fields! {
    'P' "partition" "PARTITION" => |it| format!("{}{}", it.queue.name, if it.queue.is_default { "*" } else { "" }),
    'R' "partitionname" "PARTITION" => |it| it.queue.name.clone(),
    'a' "available" "AVAIL" => |it| queue_state(&it.queue).into(),
    'l' "time" "TIMELIMIT" => |it| it.time("max", "infinite"),
    'L' "defaulttime" "DEFAULTTIME" => |it| it.time("default", "n/a"),
    'p' "prioritytier" "PRIO_TIER" => |it| it.queue.priority.to_string(),
    'B' "maxcpuspernode" "MAX_CPUS_PER_NODE" => |it| amount(&it.queue, "max", Measure::Cpus).map_or("UNLIMITED".into(), |most| most.to_string()),
    'g' "groups" "GROUPS" => |it| it.queue.settings.get("allow").cloned().unwrap_or("all".into()),
    't' "statecompact" "STATE" => |it| host_state(it.host()).1.into(),
    'T' "statelong" "STATE" => |it| host_state(it.host()).0.into(),
    'n' "nodehost" "HOSTNAMES" => |it| it.hosts[0].name.clone(),
    'o' "nodeaddr" "NODE_ADDR" => |it| it.hosts[0].name.clone(),
    'c' "cpus" "CPUS" => |it| it.host().capacity.cpus.to_string(),
    'X' "sockets" "SOCKETS" => |it| it.host().capacity.cpus.to_string(),
    'z' "socketcorethread" "S:C:T" => |it| format!("{}:1:1", it.host().capacity.cpus),
    'm' "memory" "MEMORY" => |it| (it.host().capacity.memory_bytes >> 20).to_string(),
    ' ' "allocmem" "ALLOCMEM" => |it| (it.host().capacity.memory_bytes.saturating_sub(it.host().free.memory_bytes) >> 20).to_string(),
    'e' "freemem" "FREE_MEM" => |it| it.vitals.map_or("N/A".into(), |vitals| (vitals.memory_free_bytes >> 20).to_string()),
    'O' "cpusload" "CPU_LOAD" => |it| it.vitals.map_or("N/A".into(), |vitals| format!("{:.2}", vitals.load)),
    'f' "features" "AVAIL_FEATURES" => |it| features(it.host()),
    'b' "features_act" "ACTIVE_FEATURES" => |it| features(it.host()),
    'G' "gres" "GRES" => |it| generic_resources(it.host()),
    ' ' "gresused" "GRES_USED" => |it| format!("gpu:{}", (it.host().capacity.gpus.len() as f64 - it.host().free.gpus).ceil()),
    'E' "reason" "REASON" => |it| it.host().reason.clone().unwrap_or("none".into()),
    'v' "version" "VERSION" => |_| VERSION.into(),
    's' "size" "JOB_SIZE" => |_| "1".into(),
    'r' "root" "ROOT" => |_| "no".into(),
    'h' "oversubscribe" "OVERSUBSCRIBE" => |_| "NO".into(),
    'Y' "cores" "CORES" => |_| "1".into(),
    'Z' "threads" "THREADS" => |_| "1".into(),
    'd' "disk" "TMP_DISK" => |_| "0".into(),
    'w' "weight" "WEIGHT" => |_| "1".into(),
    'u' "user" "USER" => |_| "Unknown".into(),
    'H' "timestamp" "TIMESTAMP" => |_| "Unknown".into(),
};

static SUMMED: &[Field<Group>] = fields! {
    'D' "nodes" "NODES" => |it| it.hosts.len().to_string(),
    'N' "nodelist" "NODELIST" => |it| hostlist::compress(it.hosts.iter().map(|host| host.name.as_str())),
    'C' "cpusstate" "CPUS(A/I/O/T)" => |it| slashed(&it.tally(|host| (host.cpus_in_use, host.capacity.cpus))),
    'F' "nodeaiot" "NODES(A/I/O/T)" => |it| slashed(&it.tally(|host| (host.cpus_in_use.min(1), 1))),
    'A' "nodeai" "NODES(A/I)" => |it| slashed(&it.tally(|host| (host.cpus_in_use.min(1), 1))[..2]),
};

pub(super) fn main(words: Vec<Bytes>) -> Result<ExitStatus> {
    let given = super::parse(OPTIONS, "sinfo [OPTION...]", &words)?;
    super::no_operands(&given)?;
    let mut session = Session::brief()?;
    columns::iterate(&given, || listing(&Site::read(&mut session)?, &given))
}

fn usual_format(site: &Site, given: &Given) -> String {
    let queue = site.queues.iter().map(|queue| queue.name.len() + 1).fold(9, usize::max);
    let host = site.hosts.iter().map(|host| host.name.len()).fold(9, usize::max);
    match (given.has("Node"), given.has("long")) {
        _ if given.has("list-reasons") => "%20E %9u %19H %N".into(),
        _ if given.has("summarize") => format!("%{queue}P %.5a %.10l %.16F %N"),
        (true, true) => format!("%{host}N %.6D %.{queue}P %.11T %4c %.8z %.6m %.8d %.6w %.8f %20E"),
        (true, false) => format!("%{host}N %.6D %.{queue}P %6t"),
        (false, true) => format!("%{queue}P %.5a %.10l %.10s %.4r %.8h %.10g %.6D %.11T %N"),
        (false, false) => format!("%{queue}P %.5a %.10l %.6D %.6t %N"),
    }
}

fn listing(site: &Site, given: &Given) -> Result<String> {
    let format = Format::chosen(FIELDS, given, "SINFO_FORMAT", &usual_format(site, given))?;
    let (names, states) = (job::value(given, "nodes", hostlist::expand)?, given.list("states"));
    let known = "all idle mixed allocated draining drng drained down resv maint completing unknown";
    if let Some(state) =
        states.iter().find(|state| !known.split(' ').any(|own| own.starts_with(&state.to_ascii_lowercase())))
    {
        anyhow::bail!("Invalid node state specified: {state}");
    }
    let is_wanted = |HostRow { name, standing, .. }: &&HostRow| {
        let (long, short) = host_state(standing);
        let is_in = |state: &String| {
            state.eq_ignore_ascii_case("all")
                || [long, short].iter().any(|own| own.starts_with(&state.to_ascii_lowercase()))
        };
        names.as_ref().is_none_or(|names| names.contains(name))
            && (states.is_empty() || states.iter().any(is_in))
            && !given.has(if standing.state == HostState::Unreachable { "responding" } else { "dead" })
            && !(given.has("list-reasons") && standing.state == HostState::Up)
    };
    let queues = given.list("partition");
    let queues = if queues.is_empty() {
        site.queues.iter().collect()
    } else {
        Vec::from_iter(queues.iter().filter_map(|name| site.queue(Some(name))))
    };
    let (mut groups, mut places) = (Vec::<Group>::new(), BTreeMap::new());
    for queue in queues.into_iter().map(|queue| Rc::new(queue.clone())) {
        for host in site.hosts_of(&queue).filter(is_wanted) {
            let group = Group { queue: queue.clone(), hosts: vec![host.clone()], vitals: site.vitals(host) };
            let alike = format.fields().filter(|field| field.is_among(ALIKE)).map(|field| (field.value)(&group));
            let key: Vec<_> = alike.chain(given.has("Node").then(|| format!("{} {}", host.name, queue.name))).collect();
            let place = *places.entry(key).or_insert(groups.len());
            match groups.get_mut(place) {
                Some(known) if known.hosts.iter().any(|known| known.name == host.name) => {}
                Some(known) => known.hosts.push(host.clone()),
                None => groups.push(group),
            }
        }
    }
    if given.has("Node") {
        groups.sort_by(|a, b| a.hosts[0].name.cmp(&b.hosts[0].name));
    }
    columns::sort(&mut groups, &columns::sort_keys(FIELDS, given)?);
    Ok(format.table(!given.has("noheader"), &groups))
}
