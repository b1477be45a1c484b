//! The daemon's own log.

use std::io::{self, Write};
use std::sync::Mutex;

use file_rotate::compression::Compression;
use file_rotate::suffix::AppendCount;
use file_rotate::{ContentLimit, FileRotate};
use qyard_host::Home;
use tracing::Level;

const FILE_BYTES: usize = 1 << 20;
const OLD_FILES: usize = 3;

struct Log {
    file: FileRotate<AppendCount>,
    echo: bool,
}

impl Write for Log {
    /// A log that cannot be written, as on a full disk, is no reason to stop.
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let _ = self.file.write_all(line);
        if self.echo {
            let _ = io::stderr().write_all(line);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// `QYARD_LOG=debug` adds a line for every request and attempt.
pub(crate) fn start(home: &Home, echo: bool) {
    let limit = ContentLimit::BytesSurpassed(FILE_BYTES);
    let file = FileRotate::new(home.daemon_log(), AppendCount::new(OLD_FILES), limit, Compression::None, None);
    let wanted = std::env::var("QYARD_LOG").ok().filter(|text| !text.is_empty()).map(|text| text.parse::<Level>());
    let level = wanted.as_ref().and_then(|level| level.as_ref().ok().copied()).unwrap_or(Level::INFO);
    tracing_subscriber::fmt()
        .with_writer(Mutex::new(Log { file, echo }))
        .with_max_level(level)
        .with_target(false)
        .init();
    if let Some(Err(error)) = wanted {
        tracing::warn!("QYARD_LOG is ignored: {error}");
    }
    std::panic::set_hook(Box::new(|panic| tracing::error!("{panic}")));
}
