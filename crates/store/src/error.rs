use qyard_model::Refusal;
use rusqlite::ErrorCode;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Sqlite(#[from] rusqlite::Error),
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error("the store has format {found} and this qyard knows formats up to {known}; use the newer qyard")]
    TooNew { found: u32, known: u32 },
    #[error("a record is damaged: {0}")]
    Damaged(String),
    #[error(transparent)]
    Refused(#[from] Refusal),
}

impl Error {
    /// One record cannot be read, and the rest of the store is sound.
    pub fn is_damaged_record(&self) -> bool {
        use rusqlite::Error::*;
        matches!(
            self,
            Self::Damaged(_)
                | Self::Sqlite(
                    FromSqlConversionFailure(..) | IntegralValueOutOfRange(..) | InvalidColumnType(..) | Utf8Error(..)
                )
        )
    }

    /// The file itself is damaged, which [`crate::salvage`] mends.
    pub fn is_corruption(&self) -> bool {
        matches!(self, Self::Sqlite(error) if error.sqlite_error_code() == Some(ErrorCode::DatabaseCorrupt))
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::Damaged(error.to_string())
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        match error {
            Error::Refused(refusal) => refusal,
            error => Refusal::unavailable(format!("cannot read the job store: {error}")),
        }
    }
}
