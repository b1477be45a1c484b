//! The little of HTTP/1.1 that talking to the daemon takes.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;

use crate::{Error, Result};

type Stream = BufReader<UnixStream>;

/// An answer's content. One that is cut short ends in an error, never as if it were whole.
pub struct Body<'a> {
    stream: &'a mut Stream,
    /// Of the content, or of the present chunk.
    unread: u64,
    has_more_chunks: bool,
}

pub(crate) fn exchange<'a>(
    stream: &'a mut Stream,
    (method, target): (&str, &str),
    headers: &str,
    body: &[u8],
) -> Result<(u16, Body<'a>)> {
    let head = format!(
        "{method} {target} HTTP/1.1\r\nhost: qyard\r\n{headers}content-type: application/json\r\ncontent-length: {}\r\n\r\n",
        body.len()
    );
    // One write, so that the daemon wakes once.
    stream.get_mut().write_all(&[head.as_bytes(), body].concat())?;

    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        read_line(stream, &mut head)?;
    }
    let mut headers = [httparse::EMPTY_HEADER; 32];
    let mut response = httparse::Response::new(&mut headers);
    response.parse(&head).map_err(|error| Error::Garbled(error.to_string()))?;
    let length = response.headers.iter().find(|header| header.name.eq_ignore_ascii_case("content-length"));
    let length = length.and_then(|header| str::from_utf8(header.value).ok()?.parse().ok());
    Ok((response.code.unwrap_or(0), Body { stream, unread: length.unwrap_or(0), has_more_chunks: length.is_none() }))
}

fn read_line(stream: &mut Stream, out: &mut Vec<u8>) -> io::Result<()> {
    if stream.read_until(b'\n', out)? > 0 && out.ends_with(b"\n") {
        Ok(())
    } else {
        Err(io::ErrorKind::UnexpectedEof.into())
    }
}

impl Body<'_> {
    fn start_chunk(&mut self) -> io::Result<()> {
        let mut line = Vec::new();
        // The line end after the chunk before comes first.
        while line.trim_ascii().is_empty() {
            read_line(self.stream, &mut line)?;
        }
        let Ok(httparse::Status::Complete((_, size))) = httparse::parse_chunk_size(line.trim_ascii_start()) else {
            return Err(io::ErrorKind::InvalidData.into());
        };
        (self.unread, self.has_more_chunks) = (size, size > 0);
        if size == 0 { read_line(self.stream, &mut line) } else { Ok(()) }
    }
}

impl Read for Body<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.unread == 0 && self.has_more_chunks {
            self.start_chunk()?;
        }
        let count = self.stream.take(self.unread).read(buffer)?;
        if count == 0 && self.unread > 0 && !buffer.is_empty() {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        self.unread -= count as u64;
        Ok(count)
    }
}
