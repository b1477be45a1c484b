//! The nouns that every other part of qyard shares. Nothing here does I/O.

pub mod api;
mod array;
mod bytes;
pub mod cluster;
pub mod config;
mod confinement;
pub mod custody;
mod ids;
pub mod ledger;
pub mod limits;
mod measure;
mod notice;
mod outcome;
mod output;
mod particulars;
mod people;
mod refusal;
mod resources;
pub mod shepherd;
mod spec;
mod state;
pub mod template;
mod time;
mod travel;
pub mod units;

pub use array::{ArraySpec, Indices, Stride};
pub use bytes::{Bytes, printable};
pub use confinement::{Cgroups, Limit, Limits, Warning};
pub use ids::{GroupId, HostId, HostName, JobId, JobRef, QueueId, ShepherdId, Target, Tasks, UserId};
pub use measure::{Amounts, Measure};
pub use notice::{Channel, MailEvent, Notice, Notify, check_address};
pub use outcome::{Exit, Outcome, Run, StartFailure, StartStep};
pub use output::{OutputPattern, Stream};
pub use particulars::{
    FILL_PLACEHOLDERS, FILL_PREFIX, HostFile, Particulars, Reach, RequeueOn, Signalling, Tags, check_signal,
};
pub use people::{Account, People, Role};
pub use refusal::{Refusal, RefusalKind};
pub use resources::{Allocation, Capacity, Demand, Extras, Gpu, WHOLE_GPU, check_label};
pub use spec::{Condition, Environment, Input, JOB_VARIABLES, Settings, Spec, TaskOf, command_line};
pub use state::{Reason, State, Tally};
pub use time::Time;
pub use travel::{FolderId, Landmark, Travel, Visit};

/// The queue that every new daemon has.
pub const DEFAULT_QUEUE: &str = "batch";

/// The queue that `cluster init` makes, whose jobs run on any host.
pub const CLUSTER_QUEUE: &str = "cluster";

/// Where programs are looked for by a job that has no `PATH`.
pub const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

/// The shell line that reads a clean copy of a script, while `$0` still names the original.
pub const SOURCE_COPY: &str = ". \"$QYARD_SCRIPT\"";

/// Gives a type with `Display` and `FromStr` the same spelling in JSON.
macro_rules! serde_as_text {
    ($type:ty) => {
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserializer.deserialize_str($crate::TextVisitor(std::marker::PhantomData))
            }
        }
    };
}
use serde_as_text;

struct TextVisitor<T>(std::marker::PhantomData<T>);

impl<T: std::str::FromStr<Err: std::fmt::Display>> serde::de::Visitor<'_> for TextVisitor<T> {
    type Value = T;

    fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("a string")
    }

    fn visit_str<E: serde::de::Error>(self, text: &str) -> Result<T, E> {
        text.parse().map_err(E::custom)
    }
}
