//! `qstat -f` and `qstat -g c`: each queue on each of its hosts.

use std::collections::HashMap;

use anyhow::Result;
use qyard_frontend::Session;
use qyard_model::State;
use qyard_model::api::{Record, RecordQuery, Selection};

use super::View;
use crate::grid_engine::architecture;
use crate::grid_engine::standing::{XML_START, element, instance_state, queue_instance};
use crate::records;
use crate::site::Site;

pub(crate) struct Instance {
    pub(crate) queue: String,
    pub(crate) host: String,
    pub(crate) used: u32,
    pub(crate) total: u32,
    pub(crate) state: &'static str,
    load: Option<f64>,
}

pub(crate) fn instances(session: &mut Session, site: &Site) -> Result<Vec<Instance>> {
    let query = RecordQuery {
        jobs: Selection { states: vec![State::Running, State::Suspended], ..Selection::default() },
        ..RecordQuery::default()
    };
    let used = records::fold(session, query, HashMap::new, |used, job| {
        *used.entry(queue_instance(&job)).or_insert(0) += job.cpus
    })?;
    let all = site.queues.iter().flat_map(|queue| site.hosts_of(queue).map(move |host| (queue, host)));
    let instances = all.map(|(queue, host)| Instance {
        used: used.get(&format!("{}@{}", queue.name, host.name)).copied().unwrap_or(0),
        total: host.standing.capacity.cpus,
        state: instance_state(queue, host),
        load: site.vitals(host).map(|vitals| vitals.load),
        queue: queue.name.clone(),
        host: host.name.clone(),
    });
    Ok(instances.collect())
}

fn shown(load: Option<f64>) -> String {
    load.map_or("-NA-".into(), |load| format!("{load:.2}"))
}

pub(super) fn full(instances: &[Instance], running: &[Record], view: View, hides_empty: bool) -> String {
    let mut by_instance = HashMap::<_, Vec<_>>::new();
    running.iter().for_each(|job| by_instance.entry(queue_instance(job)).or_default().push(job));
    let mut text = String::from(if view.is_xml {
        ""
    } else {
        "queuename                      qtype resv/used/tot. load_avg arch          states\n"
    });
    for Instance { queue, host, used, total, state, load } in
        instances.iter().filter(|instance| instance.used > 0 || !hides_empty)
    {
        let name = format!("{queue}@{host}");
        let jobs = view.lines(by_instance.remove(&name).unwrap_or_default(), 3);
        if !view.is_xml {
            let (rule, slots) = ("-".repeat(81), format!("0/{used}/{total}"));
            text += &format!(
                "{rule}\n{name:<30.30} BIP   {slots:<14} {:<8} {:<13} {state}\n{jobs}",
                shown(*load),
                architecture()
            );
            continue;
        }
        let children = [
            ("name", Some(name)),
            ("qtype", Some("BIP".into())),
            ("slots_used", Some(used.to_string())),
            ("slots_resv", Some("0".into())),
            ("slots_total", Some(total.to_string())),
            ("load_avg", load.map(|load| format!("{load:.5}"))),
            ("arch", Some(architecture())),
            ("state", (!state.is_empty()).then(|| (*state).into())),
        ];
        let children: String =
            children.into_iter().filter_map(|(name, value)| Some(element(3, name, value?))).collect();
        text += &format!("    <Queue-List>\n{children}{jobs}    </Queue-List>\n");
    }
    text
}

pub(super) fn summary(instances: &[Instance], is_xml: bool) -> String {
    let line = |instances: &[Instance]| {
        let sum = |count: &dyn Fn(&Instance) -> u32| instances.iter().map(count).sum::<u32>();
        let (used, total, stopped) =
            (sum(&|it| it.used), sum(&|it| it.total), sum(&|it| if it.state.is_empty() { 0 } else { it.total }));
        let free = sum(&|it| if it.state.is_empty() { it.total.saturating_sub(it.used) } else { 0 });
        let (name, load) = (
            &instances[0].queue,
            instances.iter().map(|it| it.load).sum::<Option<f64>>().map(|load| load / f64::from(total.max(1))),
        );
        if !is_xml {
            return format!(
                "{name:<30.30} {:>7} {used:>6} {:>6} {free:>6} {total:>6} {:>6} {stopped:>6} \n",
                shown(load),
                0,
                0
            );
        }
        let counts = [
            ("used", used),
            ("resv", 0),
            ("available", free),
            ("total", total),
            ("temp_disabled", 0),
            ("manual_intervention", stopped),
        ];
        let load = load.map(|load| element(2, "load", format!("{load:.5}"))).unwrap_or_default();
        format!(
            "  <cluster_queue_summary>\n{}{load}{}  </cluster_queue_summary>\n",
            element(2, "name", name),
            counts.map(|(name, count)| element(2, name, count)).concat()
        )
    };
    let lines: String = instances.chunk_by(|a, b| a.queue == b.queue).map(line).collect();
    match is_xml {
        true => format!("{XML_START}<job_info>\n{lines}</job_info>\n"),
        false => format!(
            "CLUSTER QUEUE                   CQLOAD   USED    RES  AVAIL  TOTAL aoACDS  cdsuE  \n{}\n{lines}",
            "-".repeat(80)
        ),
    }
}
