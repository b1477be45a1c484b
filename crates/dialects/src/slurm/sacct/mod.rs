//! `sacct`.

mod rows;

use std::collections::HashMap;
use std::time::Duration;

use anyhow::Result;
use qyard_frontend::Session;
use qyard_model::Bytes;
use qyard_model::api::RecordQuery;

use super::filter::Filter;
use super::sheet::{LAYOUT, Sheet};
use super::standing::{self, Job};
use super::{COMMON, job, values};
use crate::options::{Given, Syntax, Table, acts, refused};
use crate::records::{self, EVER, RecordExt};
use crate::values::binary_unit;
use crate::{ExitStatus, Failure, print};
use rows::{Row, Step, all_fields};

const OPTIONS: Table = Table(
    Syntax::Mixed,
    &[
        &[
            acts("-j --jobs IDS", "these jobs or steps, however old"),
            acts("-S --starttime TIME", "jobs that were unfinished after this; midnight by default"),
            acts("-E --endtime TIME", "jobs that were submitted before this"),
            acts("-u --user --uid NAMES", "these users' jobs, and not yours"),
            acts("-a --allusers", "everybody's"),
            acts("--name NAMES", "only those of these names"),
            acts("-r --partition NAMES", "only those in these queues"),
            acts("-s --state STATES", "only those that are in these states"),
            acts("-N --nodelist HOSTS", "only those on these hosts"),
            acts("-A --account --accounts NAMES", "only those with these accounts"),
            acts("-q --qos NAMES", "only those with these qualities of service"),
            acts("-W --wckey --wckeys KEYS", "only those with these keys"),
            acts("-X --allocations", "no steps"),
            acts("-o --format --fields FIELDS", "such as jobid,jobname%30,state"),
            acts("-b --brief", "id, state and exit code"),
            acts("-l --long", "many fields"),
            acts("-e --helpformat", "list the fields"),
            acts("--units K|M|G|T", "for memory"),
            acts("--noconvert", "memory in megabytes"),
            acts("-L --allclusters --local", "there is one cluster"),
            acts("-h --help", "show this"),
            refused("--json --yaml", "`qyard list --all --json` prints JSON"),
            refused("-D --duplicates", "`qyard show` has the earlier attempts"),
            refused("-T --truncate", "times are shown whole"),
            refused("-B --batch-script --env-vars", "use `scontrol write batch_script`"),
        ],
        LAYOUT,
        COMMON,
    ],
);

const USUAL: &str = "jobid,jobname,partition,account,alloccpus,state,exitcode";
const BRIEF: &str = "jobid,state,exitcode";
const LONG: &str =
    "jobid,jobidraw,jobname,partition,maxrss,ntasks,alloccpus,elapsed,totalcpu,state,exitcode,reqmem,reqtres,alloctres";

fn field_names(given: &Given) -> String {
    let named = |(key, value): (&str, &Bytes)| {
        [("format", value.to_string().as_str()), ("brief", BRIEF), ("long", LONG)]
            .iter()
            .find(|it| it.0 == key)
            .map(|it| it.1.to_owned())
    };
    let names = given.items().filter_map(named).reduce(|list, next| format!("{list},{next}"));
    let names = names.or_else(|| std::env::var("SACCT_FORMAT").ok()).unwrap_or(USUAL.into());
    if names.eq_ignore_ascii_case("all") {
        all_fields().map(|field| field.0).collect::<Vec<_>>().join(",")
    } else {
        names
    }
}

pub(super) fn main(words: Vec<Bytes>) -> Result<ExitStatus> {
    let mut given = super::parse(OPTIONS, "sacct [OPTION...]", &words)?;
    super::no_operands(&given)?;
    given.refuse_empty(&["jobs", "user"])?;
    if given.has("helpformat") {
        return print(all_fields().map(|field| format!("{}\n", field.0)).collect::<String>());
    }
    let names = field_names(&given);
    let (sheet, mut values) = Sheet::new(&given, &names, &all_fields().collect::<Vec<_>>())?;
    // Snakemake asks for just these two, and would wait for ever for a job that is "CANCELLED by" anyone.
    if names.eq_ignore_ascii_case("JobIdRaw,State") {
        values[1] = |row| row.state().name.into();
    }
    let named = given.list("jobs").into_iter().map(|word| {
        values::ids(&word).ok_or_else(|| Failure(1, format!("sacct: fatal: Bad job/step specified: {word}")))
    });
    let named = named.collect::<Result<Vec<_>, _>>()?;
    let ids: Vec<_> = named.iter().flat_map(|(ids, _)| ids.clone()).collect();
    let mut steps = HashMap::<_, Vec<_>>::new();
    named.iter().for_each(|(ids, step)| ids.iter().for_each(|id| steps.entry(id.to_string()).or_default().push(*step)));
    let states = given.text("state").map(|list| standing::states("sacct", &list)).transpose()?;
    let moment = |key| job::value(&given, key, |text| values::moment(text, true));
    let (since, until) = (moment("starttime")?, moment("endtime")?);
    let unit =
        job::value(&given, "units", |unit| Some((unit.chars().next()?.to_ascii_uppercase(), binary_unit(unit)?)))?;
    let unit = unit.or(given.has("noconvert").then_some(('M', 1 << 20)));
    let sees_all = given.has("allusers") || !ids.is_empty() || qyard_host::machine::user() == qyard_model::UserId::ROOT;
    if !sees_all && !given.has("user") {
        given.set("me", "");
    }
    let mut filter = Filter::of(&given);
    let ended_since = since.or(if ids.is_empty() { values::moment("midnight", true) } else { EVER });
    let has_steps = !given.has("allocations");
    let query = RecordQuery {
        jobs: filter.narrow(ids),
        ended_since,
        details: true,
        steps: has_steps || names.to_ascii_lowercase().contains("derived"),
    };
    let text = records::fold(
        &mut Session::brief()?,
        query,
        || sheet.header(&given),
        |text, record| {
            let job = Job::from(record);
            let row = |step| Row { job: &job, step, unit };
            // A time has no fraction, and `now` is to have what was submitted in this very second.
            let is_in_time = until.is_none_or(|until| job.submitted_at <= until + Duration::from_secs(1));
            if is_in_time
                && filter.passes(&job)
                && states.as_ref().is_none_or(|states| states.contains(&row(None).state()))
            {
                let all =
                    Step::batch(&job).into_iter().chain(job.course().steps.iter().map(|step| Step::of(&job, step)));
                // `None` among them stands for the job with all its steps.
                let names = [job.id.to_string(), job.number().to_string(), job.array_id()];
                let picked: Vec<_> = names.iter().filter_map(|name| steps.get(name)).flatten().collect();
                let is_whole = picked.is_empty() || picked.contains(&&None);
                let shown = all.filter(|step| has_steps && (is_whole || picked.contains(&&Some(step.id))));
                let own = is_whole.then(|| row(None));
                own.into_iter()
                    .chain(shown.map(Some).map(row))
                    .for_each(|row| sheet.add(text, values.iter().map(|value| value(&row))));
            }
        },
    )?;
    print(text)
}
