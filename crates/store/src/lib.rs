//! qyard's durable state, in SQLite.
//!
//! There is one [`Store`], which writes, and any number of [`Reader`]s, which see only what is
//! committed. A store is also a reader, one that sees its own open transaction.

mod custody;
mod error;
mod load;
mod notices;
mod open;
mod prune;
mod read;
mod rows;
mod salvage;
mod select;
mod steps;
mod write;

use rusqlite::Connection;

pub use custody::Parcel;
pub use error::{Error, Result};
pub use open::FORMAT_VERSION;
pub use read::{Listed, Note, Usage};
pub use salvage::salvage;
pub use select::{Filter, Selected};

pub struct Reader {
    connection: Connection,
    inode: Option<u64>,
    has_met_corruption: std::cell::Cell<bool>,
    /// The latest few that have matched their hashes, as most jobs share an environment with many others.
    sound_blobs: std::cell::RefCell<std::collections::VecDeque<(blake3::Hash, Vec<u8>)>>,
}

pub struct Store {
    reader: Reader,
    /// How many consignments the open transaction has changed.
    consigned: std::cell::Cell<u32>,
    is_enlarged: bool,
}

impl std::ops::Deref for Store {
    type Target = Reader;

    fn deref(&self) -> &Reader {
        &self.reader
    }
}
