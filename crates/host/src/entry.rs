//! A leaner way into `main` than the standard library's.
//!
//! That one reads `/proc/self/maps` and sets up a signal stack, only to word the message for a
//! stack overflow, and so takes a twentieth of a submission's time.

use std::io::Write;

use nix::sys::signal::{SigHandler, Signal, signal};
use rustix::fs::{Mode, OFlags};

/// Makes `$main`, a `fn() -> u8`, the entry point of a `#![no_main]` program.
#[macro_export]
macro_rules! entry_point {
    ($main:path) => {
        // SAFETY: the program is `no_main`, so nothing else defines this symbol.
        #[unsafe(export_name = "main")]
        extern "C" fn entry_point() -> std::ffi::c_int {
            $crate::entry::run($main)
        }
    };
}

/// Does what the program does rely on from the standard start-up. The C library passes the
/// arguments to `std::env` by itself.
pub fn run(main: fn() -> u8) -> std::ffi::c_int {
    // If a standard stream is closed, the next file opened would become it.
    for stream in [rustix::stdio::stdin(), rustix::stdio::stdout(), rustix::stdio::stderr()] {
        if rustix::io::fcntl_getfd(stream).is_err() {
            std::mem::forget(rustix::fs::open("/dev/null", OFlags::RDWR, Mode::empty()));
        }
    }
    // SAFETY: ignoring a signal runs no code of ours.
    let _ = unsafe { signal(Signal::SIGPIPE, SigHandler::SigIgn) };
    let status = main();
    let _ = std::io::stdout().flush();
    status.into()
}
