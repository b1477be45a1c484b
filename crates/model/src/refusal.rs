use serde::{Deserialize, Serialize};

/// Why a request was not carried out, in words for the person who made it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub kind: RefusalKind,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RefusalKind {
    /// The request is wrong in itself.
    Invalid,
    NotFound,
    /// It is not for the caller to do or to see.
    Forbidden,
    /// The job is in no state to have this done to it.
    Conflict,
    /// The daemon cannot do it now, for example on a full disk.
    Unavailable,
    /// The host that it is for cannot be reached, and has not been given it.
    Unreachable,
    /// That host was lost while it had the request, which it may or may not have carried out.
    Interrupted,
}

impl Refusal {
    pub fn invalid(message: impl Into<String>) -> Self {
        Self { kind: RefusalKind::Invalid, message: message.into() }
    }

    pub fn not_found(message: impl Into<String>) -> Self {
        Self { kind: RefusalKind::NotFound, message: message.into() }
    }

    pub fn forbidden(message: impl Into<String>) -> Self {
        Self { kind: RefusalKind::Forbidden, message: message.into() }
    }

    pub fn conflict(message: impl Into<String>) -> Self {
        Self { kind: RefusalKind::Conflict, message: message.into() }
    }

    pub fn unavailable(message: impl Into<String>) -> Self {
        Self { kind: RefusalKind::Unavailable, message: message.into() }
    }

    pub fn no_means_of_mail() -> Self {
        Self::conflict(
            "this host cannot send mail; install sendmail, or name a server with `qyard config set mail.smtp=smtp://HOST`",
        )
    }

    pub fn no_such_job(job: crate::JobId) -> Self {
        Self::not_found(format!("there is no job {job}; `qyard list --all` shows those that are kept"))
    }
}
