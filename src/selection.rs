//! The options with which commands say which jobs they mean.

use std::ffi::OsString;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use qyard_model::api::Selection;
use qyard_model::{State, Target};

use crate::Usage;

#[derive(clap::Args)]
pub(crate) struct Jobs {
    /// 12, 12-20, an array task 12_3 or 12_3-7, 12.host, or last
    #[arg(value_name = "ID", value_delimiter = ',')]
    pub(crate) ids: Vec<Target>,
    /// All of your jobs
    #[arg(short, long)]
    pub(crate) all: bool,
    /// Only jobs with this name; * and ? are wildcards
    #[arg(short, long)]
    name: Option<OsString>,
    /// Only jobs in this queue
    #[arg(short, long)]
    queue: Option<String>,
    /// This user's jobs and not yours; '*' for everybody's
    #[arg(short, long)]
    user: Option<String>,
}

#[derive(clap::Args)]
pub(crate) struct States {
    /// Only jobs in this state; may be repeated
    #[arg(short, long = "state", value_name = "STATE", value_delimiter = ',', ignore_case = true, value_parser = state_parser())]
    pub(crate) states: Vec<State>,
}

fn state_parser() -> impl TypedValueParser<Value = State> {
    PossibleValuesParser::new(State::NAMES).try_map(|word| word.to_ascii_lowercase().parse::<State>())
}

impl Jobs {
    pub(crate) fn selection(self, states: Vec<State>) -> Selection {
        Selection {
            ids: self.ids,
            all: self.all,
            name: self.name.map(Into::into),
            queue: self.queue,
            user: self.user,
            states,
        }
    }
}

/// For commands that never act on everything unless told to.
pub(crate) fn required(selection: Selection) -> Result<Selection, Usage> {
    if selection.all && !selection.ids.is_empty() {
        return Err(Usage("give ids or --all, not both".into()));
    }
    if selection.is_empty() {
        Err(Usage("say which jobs: an id such as 12 or last, --all, or a filter such as --name".into()))
    } else {
        Ok(selection)
    }
}
