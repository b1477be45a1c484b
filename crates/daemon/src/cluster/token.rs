//! The token with which a host joins: where the head is, how to know it, and a secret that works once.

use std::fmt;
use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use qyard_model::{HostId, Refusal};
use serde::{Deserialize, Serialize};

use super::trust::PUBLIC_KEY_BYTES;

/// It also keeps a token from looking like an option.
const PREFIX: &str = "qyard1-";

pub(super) type Secret = [u8; 16];

#[derive(Serialize, Deserialize)]
pub(super) struct Token {
    pub(super) authority: [u8; PUBLIC_KEY_BYTES],
    pub(super) secret: Secret,
    pub(super) head: HostId,
    pub(super) addresses: Vec<String>,
}

/// What the head keeps of it.
pub(super) fn hash(secret: &Secret) -> String {
    blake3::hash(secret).to_string()
}

fn checksum(bytes: &[u8]) -> [u8; 2] {
    let hash = blake3::hash(bytes);
    [hash.as_bytes()[0], hash.as_bytes()[1]]
}

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let bytes = postcard::to_stdvec(self).map_err(|_| fmt::Error)?;
        write!(f, "{PREFIX}{}", URL_SAFE_NO_PAD.encode([&bytes[..], &checksum(&bytes)].concat()))
    }
}

impl FromStr for Token {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<Self, Refusal> {
        // It may have been through a mail program or an editor.
        let text: String = text.chars().filter(|c| !c.is_whitespace() && *c != '\u{feff}').collect();
        let read = || {
            let bytes = URL_SAFE_NO_PAD.decode(text.strip_prefix(PREFIX)?).ok()?;
            let (content, _) = bytes.split_last_chunk().filter(|(content, sum)| checksum(content) == **sum)?;
            postcard::from_bytes(content).ok()
        };
        read()
            .ok_or_else(|| Refusal::invalid("that is not a whole token; `qyard cluster invite` on the head prints one"))
    }
}
