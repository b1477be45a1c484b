//! Which local user and group stand for those of another host.

use super::keys::items;
use crate::{HostName, Refusal};

/// Below it are root and the system's own accounts, by `UID_MIN` of most distributions.
const FIRST_PERSON: u32 = 1000;
/// `nobody` and its like.
const OVERFLOW: std::ops::RangeInclusive<u32> = 65534..=65535;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::EnumString)]
#[strum(serialize_all = "kebab-case", ascii_case_insensitive)]
pub enum MapMode {
    /// The same name, which must have the same id.
    #[default]
    Name,
    Id,
    Table,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Mapping {
    pub mode: MapMode,
    /// These come before the mode.
    pub users: MapTable,
    pub groups: MapTable,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MapTable(Vec<Entry>);

#[derive(Clone, Debug, PartialEq, Eq)]
struct Entry {
    /// A name or an id.
    remote: String,
    host: Option<HostName>,
    local: String,
}

impl MapTable {
    pub(super) fn parse(text: &str) -> Result<Self, Refusal> {
        let entry = |item: &str| {
            let (from, local) = item.rsplit_once(':')?;
            let (remote, host) = from.rsplit_once('@')?;
            let host = (host != "*").then(|| host.parse()).transpose().ok()?;
            (!remote.is_empty() && !local.is_empty()).then(|| Entry {
                remote: remote.into(),
                host,
                local: local.into(),
            })
        };
        let entries: Option<_> = items(text).map(entry).collect();
        entries.map(Self).ok_or_else(|| Refusal::invalid("each item looks like NAME@HOST:LOCAL, with * for any host"))
    }

    /// An entry for the host itself comes before one for any.
    pub fn local_name(&self, host: &str, name: &str, id: u32) -> Option<&str> {
        let is_meant = |entry: &&Entry| {
            (entry.remote == name || entry.remote.parse() == Ok(id))
                && entry.host.is_none_or(|own| own.eq_ignore_ascii_case(host))
        };
        self.0.iter().filter(is_meant).min_by_key(|entry| entry.host.is_none()).map(|entry| entry.local.as_str())
    }

    pub fn local_names(text: &str) -> impl Iterator<Item = &str> {
        items(text).filter_map(|item| Some(item.rsplit_once(':')?.1))
    }
}

/// Such an account is mapped only by the table.
pub fn is_system_id(id: u32) -> bool {
    id < FIRST_PERSON || OVERFLOW.contains(&id)
}
