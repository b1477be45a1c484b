//! Picking jobs by the options that several commands have.

use qyard_model::Target;

use super::standing::Job;

pub(super) struct Filter {
    /// Each with the values that pass.
    tests: Vec<(&'static str, Vec<String>)>,
}

impl Filter {
    const BY_TAG: [&str; 3] = ["account", "qos", "wckey"];

    pub(super) fn of(given: &crate::options::Given) -> Self {
        let keys = ["user", "name", "partition", "nodelist"].into_iter().chain(Self::BY_TAG);
        let mut tests: Vec<_> = keys.map(|key| (key, given.list(key))).collect();
        for (key, values) in &mut tests {
            match *key {
                "nodelist" => {
                    *values = values
                        .iter()
                        .flat_map(|list| super::hostlist::expand(list).unwrap_or(vec![list.clone()]))
                        .collect()
                }
                "user" if given.has("me") => values.push(qyard_host::machine::user().0.to_string()),
                _ => {}
            }
        }
        tests.retain(|(key, values)| !values.is_empty() || (given.has(key) && *key == "name"));
        Self { tests }
    }

    /// For a command that takes one value for each, commas and all.
    pub(super) fn of_single_values(given: &crate::options::Given) -> Self {
        let mut filter = Self::of(given);
        for (key, values) in filter.tests.iter_mut().filter(|(key, _)| *key != "nodelist") {
            given.text(key).into_iter().for_each(|value| *values = vec![value]);
        }
        filter
    }

    pub(super) fn is_empty(&self) -> bool {
        self.tests.is_empty()
    }

    pub(super) fn needs_details(&self) -> bool {
        self.tests.iter().any(|(key, _)| Self::BY_TAG.contains(key))
    }

    /// Leaves to the daemon what it can do. It also knows a queue by its aliases.
    pub(super) fn narrow(&mut self, ids: Vec<Target>) -> qyard_model::api::Selection {
        let mut take = |wanted| {
            self.tests
                .extract_if(.., |(key, values)| *key == wanted && values.len() == 1)
                .next()
                .and_then(|(_, mut values)| values.pop())
        };
        let (user, queue) = (take("user"), take("partition"));
        let name =
            self.tests.iter().find(|(key, values)| *key == "name" && values.len() == 1 && !values[0].contains('\\'));
        let name = name.map(|(_, values)| super::job::only_name(&values[0].as_str().into()));
        qyard_model::api::Selection { ids, user, queue, name, ..Default::default() }
    }

    pub(super) fn passes(&self, job: &Job) -> bool {
        self.tests.iter().all(|(key, values)| {
            values.iter().any(|value| match *key {
                "user" => *value == job.user || *value == job.uid.0.to_string(),
                "name" => *value == job.name,
                "partition" => *value == job.queue,
                "nodelist" => value == job.host(),
                "qos" => *value == job.tag_or("qos", "normal"),
                key => *value == job.tag_or(key, ""),
            })
        })
    }
}
