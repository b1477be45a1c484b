//! What the names in scripts written for another site mean here.

use super::{Config, keys};
use crate::api::JobOptions;
use crate::units::{parse_duration, parse_size};
use crate::{Refusal, check_label, printable};

pub(super) const PREFIX: &str = "alias.";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Alias {
    Cpus,
    Memory,
    Gpus,
    Time,
    Resource(String),
    Class(String),
    /// It is only recorded, as a tag.
    Nothing,
}

impl std::str::FromStr for Alias {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<Self, Refusal> {
        Ok(match (text.to_ascii_lowercase().as_str(), text.split_once('.')) {
            ("cpus", _) => Self::Cpus,
            ("memory", _) => Self::Memory,
            ("gpus", _) => Self::Gpus,
            ("time", _) => Self::Time,
            ("none", _) => Self::Nothing,
            (_, Some((kind, name))) if kind.eq_ignore_ascii_case("resource") => Self::Resource(check_label(name)?),
            (_, Some((kind, name))) if kind.eq_ignore_ascii_case("class") => Self::Class(check_label(name)?),
            _ => return Err(Refusal::invalid("it is cpus, memory, gpus, time, resource.NAME, class.NAME or none")),
        })
    }
}

impl Config {
    /// Leaves only resources and classes by their real names. A request that is no alias is for a
    /// class if it is a mere wish such as `true`, and otherwise for a resource.
    pub fn resolve_names(&self, options: &mut JobOptions) -> Result<(), Refusal> {
        crate::limits::check_count("the requests", options.requests.len(), crate::limits::LABELS)?;
        let alias = |name: &str| self.aliases.get(&keys::tidy(&format!("{PREFIX}{name}")));
        let classes = options.classes.extract_if(.., |name| alias(name).is_some()).map(|name| (name, String::new()));
        let counts = options.resources.extract_if(.., |name, _| alias(name).is_some());
        let requests: Vec<_> = classes
            .chain(counts.map(|(name, count)| (name, count.to_string())))
            .chain(options.requests.drain(..))
            .collect();
        for (name, value) in requests {
            let is_wish = ["", "true", "yes", "y"].iter().any(|word| value.eq_ignore_ascii_case(word));
            let shown = printable(format!("{name}={value}").as_bytes()).into_owned();
            let about = |refusal: Refusal| Refusal::invalid(format!("cannot ask for {shown}: {refusal}"));
            let count =
                || if is_wish { Ok(1) } else { value.parse::<u32>().map_err(|_| about(self.no_count(&name, &value))) };
            let own = if is_wish { Alias::Class } else { Alias::Resource }(check_label(&name).map_err(about)?);
            match alias(&name).unwrap_or(&own) {
                Alias::Cpus => options.cpus = Some(count()?),
                Alias::Gpus => options.gpus = Some(count()?.into()),
                Alias::Memory => options.memory_bytes = Some(parse_size(&value).map_err(about)?),
                Alias::Time => {
                    let seconds = value.parse::<u32>().map(f64::from);
                    let seconds = seconds.or_else(|_| parse_duration(&value).map(|limit| limit.as_secs_f64()));
                    options.time_limit_seconds = Some(seconds.map_err(about)?);
                }
                Alias::Resource(real) => _ = options.resources.insert(real.clone(), count()?),
                Alias::Class(real) => _ = options.classes.insert(real.clone()),
                Alias::Nothing => _ = options.tags.insert(name.clone(), if is_wish { "true" } else { &value }.into()),
            }
        }
        Ok(())
    }

    /// Such a value is most often another site's name for memory or time.
    fn no_count(&self, name: &str, value: &str) -> Refusal {
        let known: Vec<_> =
            self.host.resources.keys().chain(self.cluster.resources.keys()).map(String::as_str).collect();
        let known =
            if known.is_empty() { "none is declared".into() } else { format!("there are: {}", known.join(", ")) };
        let likely = [("memory", parse_size(value).is_ok()), ("time", parse_duration(value).is_ok())];
        let command = format!("`qyard config set {PREFIX}{name}");
        let advice = match likely.iter().find(|(_, fits)| *fits) {
            Some((meaning, _)) => format!("{command}={meaning}` makes it mean that, and `=none`"),
            None => format!("{command}=none`"),
        };
        Refusal::invalid(format!("a resource is a count, and {known}; {advice} has it only recorded"))
    }

    /// As `find_queue`, with the way to make a foreign script's name work.
    pub fn queue_to_enter(&self, name: Option<&str>) -> Result<crate::QueueId, Refusal> {
        self.find_queue(name).map_err(|mut refusal| {
            let likely = self.default_queue.and_then(|id| self.queues.get(&id)).or(self.queues.values().next());
            if let Some((name, likely)) = name.and_then(|name| check_label(name).ok()).zip(likely) {
                refusal.message +=
                    &format!("; `qyard queue set {} aliases+={name}` gives it that name too", likely.name);
            }
            refusal
        })
    }
}
