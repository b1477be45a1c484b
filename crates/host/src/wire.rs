//! Framing of the messages between daemon and shepherd: length, version, then postcard.

use std::io;

use qyard_model::shepherd::VERSION;
use serde::Serialize;
use serde::de::DeserializeOwned;

const HEADER_BYTES: usize = 8;

pub fn encode(message: &impl Serialize, out: &mut Vec<u8>) {
    let start = out.len();
    out.extend([0; 4]);
    out.extend(VERSION.to_le_bytes());
    postcard::to_io(message, &mut *out).expect("a message can be written to memory");
    let length = (out.len() - start - HEADER_BYTES) as u32;
    out[start..start + 4].copy_from_slice(&length.to_le_bytes());
}

/// The first message and what follows it, or `None` if it has not arrived whole.
pub(crate) fn decode_one<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<Option<(T, &[u8])>> {
    let split = || {
        let (length, rest) = bytes.split_first_chunk()?;
        let (version, rest) = rest.split_first_chunk()?;
        Some((u32::from_le_bytes(*version), rest.split_at_checked(u32::from_le_bytes(*length) as usize)?))
    };
    match split() {
        None => Ok(None),
        Some((VERSION, (body, rest))) => Ok(Some((postcard::from_bytes(body).map_err(io::Error::other)?, rest))),
        Some((version, _)) => Err(io::Error::other(format!("a shepherd message has the unknown version {version}"))),
    }
}

/// Removes every whole message from the front of `received`.
pub fn decode<T: DeserializeOwned>(received: &mut Vec<u8>) -> io::Result<Vec<T>> {
    let (mut messages, mut rest) = (Vec::new(), received.as_slice());
    while let Some((message, after)) = decode_one(rest)? {
        messages.push(message);
        rest = after;
    }
    received.drain(..received.len() - rest.len());
    Ok(messages)
}
