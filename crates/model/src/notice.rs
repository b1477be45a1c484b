//! Telling a job's owner how it went.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, IntoStaticStr, VariantNames};

use crate::{JobId, Refusal, State, limits};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display, EnumString, VariantNames)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case", ascii_case_insensitive)]
pub enum MailEvent {
    Start,
    End,
    /// Any end but success.
    Fail,
}

/// When a job's owner is mailed, and whether it has a command for its end. Stored as these bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Notify(pub u8);

impl Notify {
    const COMMAND: u8 = 1 << 7;

    pub fn mails_on(self, event: MailEvent) -> bool {
        self.0 & 1 << event as u8 != 0
    }

    pub fn mail_events(self) -> Vec<MailEvent> {
        [MailEvent::Start, MailEvent::End, MailEvent::Fail].into_iter().filter(|event| self.mails_on(*event)).collect()
    }

    pub fn with_mail(self, events: &[MailEvent]) -> Self {
        Self(events.iter().fold(self.0 & Self::COMMAND, |bits, event| bits | 1 << *event as u8))
    }

    pub fn has_command(self) -> bool {
        self.0 & Self::COMMAND != 0
    }

    pub fn with_command(self, has_command: bool) -> Self {
        Self(self.0 & !Self::COMMAND | if has_command { Self::COMMAND } else { 0 })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumString, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Channel {
    Mail,
    Command,
}

/// Something to be told, which is kept until it has been.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Notice {
    pub job: JobId,
    pub channel: Channel,
    /// `Running`, or how the job ended.
    pub state: State,
}

/// A user's name or `name@domain`, with nothing that a header or a mail program could take for more.
pub fn check_address(text: &str) -> Result<String, Refusal> {
    let is_plain = |part: &str| {
        !part.starts_with('-')
            && part.split('.').all(|word| !word.is_empty())
            && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.+='".contains(&byte))
    };
    let is_sound = text.len() <= limits::NAME_BYTES && text.splitn(2, '@').all(is_plain);
    is_sound.then(|| text.into()).ok_or_else(|| Refusal::invalid("a mail address looks like name@example.org"))
}
