//! Starting, finding and signalling processes.

pub(crate) mod mark;
pub(crate) mod spawn;
pub(crate) mod tree;

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use nix::sys::signal::{SigHandler, Signal, signal};
use qyard_model::{Exit, Outcome};
use rustix::process::Pid;

/// `SIGKILL` for 9.
pub fn signal_name(number: u8) -> String {
    Signal::try_from(i32::from(number)).map_or_else(|_| format!("signal {number}"), |signal| signal.as_str().into())
}

/// `Killed` for 9, as the C library has it.
pub fn signal_description(number: u8) -> String {
    // SAFETY: any number gives a C string, which stays until this thread's next call.
    unsafe { std::ffi::CStr::from_ptr(libc::strsignal(number.into())) }.to_string_lossy().into()
}

/// `time_limit, SIGTERM` or `exit code 3`.
pub fn describe_outcome(outcome: Outcome) -> String {
    let exit = outcome.exit.map(|exit| match exit {
        Exit::Code(code) => format!("exit code {code}"),
        Exit::Signal(number) => signal_name(number),
    });
    outcome.reason.map(|reason| reason.to_string()).into_iter().chain(exit).collect::<Vec<_>>().join(", ")
}

/// For `USR1`, `sigusr1` or `10`.
pub fn signal_number(name: &str) -> Option<u8> {
    let by_name = format!("SIG{}", name.to_ascii_uppercase().trim_start_matches("SIG")).parse::<Signal>().ok();
    by_name.or_else(|| Signal::try_from(name.parse::<i32>().ok()?).ok()).map(|signal| signal as u8)
}

/// Closes all but the standard streams, or `$(qyard submit ...)` would wait for the daemon to end.
/// Call it before this process opens anything that it keeps.
pub(crate) fn close_inherited() -> io::Result<()> {
    for number in tree::numbered_entries("/proc/self/fd")?.filter(|number| *number > 2).collect::<Vec<_>>() {
        // SAFETY: nothing in this process owns a descriptor yet. The one that listed the folder
        // is closed already, and closing it again only fails.
        unsafe { libc::close(number) };
    }
    Ok(())
}

/// Undoes what `nohup`, a shell's `&` and Rust's start-up ignore, so that jobs do not inherit it.
pub(crate) fn default_all_signals() {
    for number in 1..=libc::SIGRTMAX() {
        // The C library refuses to touch two signals of its own, which `posix_spawn` leaves ignored.
        let default_action = [0u64; 8];
        // SAFETY: all zeros is the default action, and is larger than the kernel's structure.
        unsafe { libc::syscall(libc::SYS_rt_sigaction, number, &raw const default_action, 0usize, size_of::<u64>()) };
    }
}

/// Makes a write past `ulimit -f` an error like that of a full disk, and not the end.
pub(crate) fn survive_file_size_limit() -> io::Result<()> {
    // SAFETY: ignoring a signal runs no code of ours.
    unsafe { signal(Signal::SIGXFSZ, SigHandler::SigIgn) }?;
    Ok(())
}

pub(crate) enum Reaped {
    /// The usage is of the child and of all that it had itself waited for.
    Child {
        pid: Pid,
        exit: Exit,
        cpu_micros: i64,
        peak_memory_bytes: i64,
    },
    NoneEnded,
    NoChildren,
}

/// Collects one child that has ended, without waiting.
pub(crate) fn reap() -> Reaped {
    let mut status = 0;
    // SAFETY: `rusage` is plain integers, for which zero is a value.
    let mut usage: libc::rusage = unsafe { std::mem::zeroed() };
    // SAFETY: both pointers are to locals of the right types.
    let pid = unsafe { libc::wait4(-1, &mut status, libc::WNOHANG | libc::__WALL, &mut usage) };
    let pid = match pid {
        // With WNOHANG and valid flags, the only failure is ECHILD.
        ..0 => return Reaped::NoChildren,
        pid => Pid::from_raw(pid),
    };
    let Some(pid) = pid else { return Reaped::NoneEnded };
    let status = ExitStatus::from_raw(status);
    let exit =
        status.code().map_or_else(|| Exit::Signal(status.signal().unwrap_or(0) as u8), |code| Exit::Code(code as u8));
    #[allow(clippy::useless_conversion, reason = "these are narrower on 32-bit targets")]
    let (cpu_micros, peak_memory_bytes) = (
        [usage.ru_utime, usage.ru_stime]
            .iter()
            .map(|time| i64::from(time.tv_sec) * 1_000_000 + i64::from(time.tv_usec))
            .sum(),
        i64::from(usage.ru_maxrss) * 1024,
    );
    Reaped::Child { pid, exit, cpu_micros, peak_memory_bytes }
}

/// Unmaps the code that start-up touched, and forgets this process's peak memory. A job's process
/// begins in the shepherd's memory, so the kernel counts that as the least that the job has used.
pub(crate) fn shed_start_up() {
    for line in std::fs::read_to_string("/proc/self/maps").unwrap_or_default().lines() {
        let fields: Vec<&str> = line.split_whitespace().collect();
        if let [range, "r-xp", _, _, _, path] = fields[..]
            && path.starts_with('/')
            && let Some((Ok(start), Ok(end))) = range
                .split_once('-')
                .map(|(start, end)| (usize::from_str_radix(start, 16), usize::from_str_radix(end, 16)))
        {
            // SAFETY: the pages are unmodified copies of a file's, and are mapped again when touched.
            unsafe { libc::madvise(start as *mut libc::c_void, end - start, libc::MADV_DONTNEED) };
        }
    }
    let _ = std::fs::write("/proc/self/clear_refs", "5");
}
