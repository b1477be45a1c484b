//! The configuration as it is stored, and how the options of `serve` lie over it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use qyard_model::Bytes;
use qyard_model::config::{Document, QueueNames, Table};
use qyard_store::{Reader, Store};
use serde::{Deserialize, Serialize};

const KEY: &str = "config";
/// Apart from the rest, so that the jobs' queues are still known if that is damaged.
const NAMES_KEY: &str = "queue_names";
/// All that store format 1 had of a configuration.
const FORMAT_1_KEY: &str = "serve_options";

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct ServeOptions {
    pub name: Option<String>,
    pub cpus: Option<u32>,
    pub memory_bytes: Option<u64>,
    /// By index, each with a model if it is given one.
    pub gpus: Option<Vec<(u32, Option<String>)>>,
    pub resources: BTreeMap<String, u32>,
    pub classes: BTreeSet<String>,
    pub scratch: Option<Bytes>,
    pub keep: Option<Duration>,
    pub listen: Option<std::net::SocketAddr>,
}

impl ServeOptions {
    fn settings(&self) -> Table {
        let list = |items: Vec<String>| Some(items.join(", ")).filter(|list| !list.is_empty());
        let card = |(index, model): &(u32, Option<String>)| match model {
            Some(model) => format!("{index}:{model}"),
            None => index.to_string(),
        };
        let size = |bytes: u64| {
            if bytes.is_multiple_of(1 << 20) { format!("{}M", bytes >> 20) } else { format!("{}K", bytes >> 10) }
        };
        let days = |keep: Duration| {
            if keep.as_millis().is_multiple_of(86_400_000) {
                format!("{}d", keep.as_secs() / 86_400)
            } else {
                format!("{}s", keep.as_secs_f64())
            }
        };
        let settings = [
            ("host.cpus", self.cpus.map(|cpus| cpus.to_string())),
            ("host.memory", self.memory_bytes.map(size)),
            (
                "host.gpus",
                self.gpus.as_ref().map(|gpus| list(gpus.iter().map(card).collect()).unwrap_or("none".into())),
            ),
            ("host.classes", list(self.classes.iter().cloned().collect())),
            ("host.scratch", self.scratch.as_ref().map(Bytes::to_string)),
            ("host.listen", self.listen.map(|address| address.to_string())),
            ("keep", self.keep.map(days)),
        ];
        let resources = self.resources.iter().map(|(name, count)| (format!("host.resource.{name}"), count.to_string()));
        settings.into_iter().filter_map(|(key, text)| Some((key.into(), text?))).chain(resources).collect()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Record {
    document: Document,
    /// What the options of the last `serve` set. It holds until the next, or until it is configured otherwise.
    overlay: Table,
    pub(crate) host_name: Option<String>,
    pub(crate) queue_names: QueueNames,
    /// Its jobs are of several users, so it must never be served as a personal one.
    pub(crate) is_shared: bool,
    /// It stands in for one that could not be read, and must not be saved over that.
    #[serde(skip)]
    is_stand_in: bool,
}

impl Record {
    fn new(document: Document) -> Self {
        Self {
            document,
            overlay: Table::new(),
            host_name: None,
            queue_names: QueueNames::default(),
            is_shared: false,
            is_stand_in: false,
        }
    }

    /// What takes the place of one that cannot be read. With no queue, it admits and starts nothing.
    fn in_place_of_damaged(store: &Reader) -> Self {
        tracing::error!("the configuration is damaged; no job starts until `qyard config apply` has given it again");
        let names = store.meta(NAMES_KEY).ok().flatten().and_then(|text| serde_json::from_str(&text).ok());
        Self { queue_names: names.unwrap_or_default(), is_stand_in: true, ..Self::new(Document::default()) }
    }

    pub(crate) fn load(store: &Reader) -> Self {
        match store.meta(KEY) {
            Ok(Some(text)) => serde_json::from_str(&text).unwrap_or_else(|_| Self::in_place_of_damaged(store)),
            Ok(None) => {
                let options = store.meta(FORMAT_1_KEY).ok().flatten().and_then(|text| serde_json::from_str(&text).ok());
                Self::new(Document::initial()).served_with(&options.unwrap_or_default())
            }
            Err(_) => Self::in_place_of_damaged(store),
        }
    }

    pub(crate) fn save(&self, store: &mut Store) -> qyard_store::Result<()> {
        let text = serde_json::to_string(self)?;
        if self.is_stand_in || store.meta(KEY)?.as_ref() == Some(&text) {
            return Ok(());
        }
        store.set_meta(NAMES_KEY, &serde_json::to_string(&self.queue_names)?)?;
        store.set_meta(KEY, &text)
    }

    pub(crate) fn served_with(self, options: &ServeOptions) -> Self {
        Self { overlay: options.settings(), host_name: options.name.clone(), ..self }
    }

    /// All that is in force.
    pub(crate) fn document(&self) -> Document {
        let mut document = self.document.clone();
        document.site.extend(self.overlay.clone());
        document
    }

    /// With `document` in force. What `serve` set is made to last only where it is changed or `named`.
    pub(crate) fn with_document(&self, mut document: Document, named: &BTreeSet<String>) -> Self {
        let mut overlay = self.overlay.clone();
        overlay.retain(|key, text| document.site.get(key) == Some(text) && !named.contains(key));
        document.site.retain(|key, _| !overlay.contains_key(key));
        document.site.extend(self.document.site.clone().into_iter().filter(|(key, _)| overlay.contains_key(key)));
        Self { document, overlay, is_stand_in: false, ..self.clone() }
    }
}
