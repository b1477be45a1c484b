//! A stream that ends with the checksum of all before it, so that one which is cut short or changed is known.

use std::io::{self, Read, Write};

const SEAL_BYTES: usize = blake3::OUT_LEN;

/// Passes on what is written to it. Without `finish`, the stream counts as damaged.
pub struct Sealer<W>(W, blake3::Hasher);

impl<W: Write> Sealer<W> {
    pub fn new(out: W) -> Self {
        Self(out, blake3::Hasher::new())
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.0.write_all(self.1.finalize().as_bytes())?;
        self.0.flush()
    }
}

impl<W: Write> Write for Sealer<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes).inspect(|count| _ = self.1.update(&bytes[..*count]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// Gives the content, and fails at its end unless the seal is right.
pub struct Unsealer<R> {
    source: R,
    hasher: blake3::Hasher,
    /// The last bytes so far, which may turn out to be the seal.
    held: Vec<u8>,
}

impl<R: Read> Unsealer<R> {
    pub fn new(source: R) -> Self {
        Self { source, hasher: blake3::Hasher::new(), held: Vec::new() }
    }
}

impl<R: Read> Read for Unsealer<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = (buffer.len() + SEAL_BYTES).saturating_sub(self.held.len());
        self.source.by_ref().take(wanted as u64).read_to_end(&mut self.held)?;
        let count = self.held.len().saturating_sub(SEAL_BYTES).min(buffer.len());
        if count == 0 && !buffer.is_empty() && self.hasher.finalize().as_slice() != self.held {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "the copy was cut short or damaged on its way"));
        }
        buffer[..count].copy_from_slice(&self.held[..count]);
        self.hasher.update(&buffer[..count]);
        self.held.drain(..count);
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn unsealed(stream: &[u8]) -> io::Result<Vec<u8>> {
        let mut content = Vec::new();
        Unsealer::new(stream).read_to_end(&mut content).map(|_| content)
    }

    #[test]
    fn any_cut_or_change_is_noticed() {
        let (content, mut stream) = (Vec::from_iter(0..200u8), Vec::new());
        let mut sealer = Sealer::new(&mut stream);
        sealer.write_all(&content).unwrap();
        sealer.finish().unwrap();
        assert_eq!(unsealed(&stream).unwrap(), content);
        for at in 0..stream.len() {
            let mut changed = stream.clone();
            changed[at] ^= 1;
            assert!(unsealed(&stream[..at]).is_err() && unsealed(&changed).is_err(), "at {at}");
        }
    }
}
