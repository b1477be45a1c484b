//! Starting a job's process.
//!
//! The child shares the shepherd's memory until it calls `execve`, as after `vfork`, so no page
//! tables are copied. Unlike after `vfork`, the shepherd goes on meanwhile: a child stuck on a
//! FIFO or a hung mount can still be timed out and cancelled. The price is that the child may
//! only read its `Plan` and make raw system calls. It must not allocate, lock or touch `errno`.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::io;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::rc::Rc;
use std::sync::atomic::{AtomicI32, Ordering};

use qyard_model::{StartFailure, StartStep};
use rustix::fs::{Access, FlockOperation, Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{Pid, Resource, Rlimit};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout, stdout};
use rustix::thread::CpuSet;
use syscalls::{Sysno, syscall};

use crate::accounts::Credentials;

const STACK_BYTES: usize = 64 << 10;

/// What all the tasks of a grant have in common.
pub(crate) struct Program {
    /// The paths to try, in the order of `PATH`.
    pub(crate) candidates: Vec<CString>,
    pub(crate) arguments: Vec<CString>,
    pub(crate) environment: Vec<CString>,
    pub(crate) folder: CString,
    pub(crate) umask: u32,
    pub(crate) source: Source,
    pub(crate) limits: Vec<(Resource, Rlimit)>,
    pub(crate) cores: Option<CpuSet>,
    pub(crate) nice: Option<i8>,
    pub(crate) credentials: Option<Credentials>,
}

impl Program {
    /// One that runs as this process does, in the root folder.
    pub(crate) fn plain(path: CString, arguments: Vec<CString>, environment: Vec<CString>, umask: u32) -> Self {
        let (folder, source, (limits, cores, nice, credentials)) = (c"/".into(), Source::Inherited, Default::default());
        Self { candidates: vec![path], arguments, environment, folder, umask, source, limits, cores, nice, credentials }
    }
}

pub(crate) enum Source {
    Inherited,
    Pipe(CString),
    /// Takes standard output and error too.
    Terminal(CString),
}

pub(crate) enum Sink {
    Inherited,
    /// Must be open when `spawn` is called.
    Descriptor(RawFd),
    File {
        path: CString,
        /// Made if they are missing, outermost first.
        folders: Vec<CString>,
        emptying: Emptying,
    },
    SameAsStdout,
}

pub(crate) enum Emptying {
    Never,
    Always,
    /// By whichever task comes first, as told by this file, which is empty until one has.
    Once(std::fs::File),
}

pub(crate) struct Plan {
    /// The shepherd's lock and sockets. A child stuck before `execve` must not keep them open.
    pub(crate) not_for_child: Vec<RawFd>,
    /// The `cgroup.procs` files of the groups to join.
    pub(crate) cgroups: Vec<RawFd>,
    pub(crate) scratch: Option<CString>,
    pub(crate) program: Rc<Program>,
    pub(crate) more_environment: Vec<CString>,
    /// A file to read, in place of the program's `source`.
    pub(crate) input: Option<CString>,
    pub(crate) stdout: Sink,
    pub(crate) stderr: Sink,
}

impl Plan {
    /// With all that it prints going where this process's errors go.
    pub(crate) fn plain(program: Program, not_for_child: Vec<RawFd>) -> Self {
        let (cgroups, scratch, more_environment) = Default::default();
        let (program, stdout) = (Rc::new(program), Sink::Descriptor(rustix::stdio::raw_stderr()));
        Self {
            not_for_child,
            cgroups,
            scratch,
            program,
            more_environment,
            input: None,
            stdout,
            stderr: Sink::Inherited,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kinship {
    Child,
    /// A child of this process's parent, and so none of this subreaper's business.
    Sibling,
}

struct Shared {
    plan: Plan,
    arguments: Vec<*const c_char>,
    environment: Vec<*const c_char>,
    /// Zero, or the failed step's number plus one in the high half and `errno` in the low.
    failure: AtomicI32,
}

/// Dropping it leaks the memory that the child may still be using; `reaped` frees it.
pub(crate) struct Child {
    pub(crate) pid: Pid,
    memory: ManuallyDrop<(Rc<Shared>, Vec<MaybeUninit<u128>>)>,
}

impl Child {
    /// Says why the program did not start, if it did not.
    ///
    /// # Safety
    /// The process must have been waited for.
    pub(crate) unsafe fn reaped(self) -> Option<StartFailure> {
        let (shared, _stack) = ManuallyDrop::into_inner(self.memory);
        let failure = shared.failure.load(Ordering::Acquire);
        let step = StartStep::from_repr(usize::try_from((failure >> 16) - 1).ok()?)?;
        Some(StartFailure { step, errno: failure & 0xffff })
    }
}

/// The caller has every signal blocked, and no handlers that could run in the child.
pub(crate) fn spawn(plan: Plan, kinship: Kinship) -> io::Result<Child> {
    fn pointers<'a>(words: impl Iterator<Item = &'a CString>) -> Vec<*const c_char> {
        words.map(|word| word.as_ptr()).chain([std::ptr::null()]).collect()
    }
    let arguments = pointers(plan.program.arguments.iter());
    let environment = pointers(plan.program.environment.iter().chain(&plan.more_environment));
    let shared = Rc::new(Shared { plan, arguments, environment, failure: AtomicI32::new(0) });
    let mut stack: Vec<MaybeUninit<u128>> = Vec::with_capacity(STACK_BYTES / 16);
    let top = stack.spare_capacity_mut().as_mut_ptr_range().end;
    let flags = libc::CLONE_VM | libc::SIGCHLD | if kinship == Kinship::Sibling { libc::CLONE_PARENT } else { 0 };
    // SAFETY: the stack is aligned and the child's alone. It and `shared` are neither changed nor
    // freed until the child is reaped, and `child_main` keeps to the rules at the top of this file.
    let pid = unsafe { libc::clone(child_main, top.cast(), flags, Rc::as_ptr(&shared).cast_mut().cast()) };
    let pid = Pid::from_raw(pid.max(0)).ok_or_else(io::Error::last_os_error)?;
    Ok(Child { pid, memory: ManuallyDrop::new((shared, stack)) })
}

extern "C" fn child_main(argument: *mut c_void) -> c_int {
    // SAFETY: `spawn` passes a `Shared` that outlives this process's use of the address space.
    let shared = unsafe { &*argument.cast::<Shared>() };
    let (step, errno) = match prepare(&shared.plan) {
        Ok(()) => execute(shared),
        Err(failure) => failure,
    };

    shared.failure.store((step as i32 + 1) << 16 | errno.raw_os_error(), Ordering::Release);
    127
}

type Failure = (StartStep, Errno);

fn prepare(plan: &Plan) -> Result<(), Failure> {
    let during = |step| move |errno| (step, errno);
    let program = &*plan.program;
    for descriptor in &plan.not_for_child {
        // SAFETY: this process has its own table of descriptors, and never uses these.
        unsafe { rustix::io::close(*descriptor) };
    }
    // A group of its own, so that `kill 0` in the job spares the shepherd.
    match program.source {
        Source::Terminal(_) => rustix::process::setsid().map(drop),
        _ => rustix::process::setpgid(None, None),
    }
    .map_err(during(StartStep::Process))?;
    let no_signals = 0u64;
    // SAFETY: the kernel reads one signal set, of the size given, from a local.
    let _ = unsafe { syscall!(Sysno::rt_sigprocmask, libc::SIG_SETMASK, &raw const no_signals, 0, size_of::<u64>()) };
    confine(plan).map_err(during(StartStep::Limits))?;
    // From here on it has the user's rights and no more, and only from here does it touch the user's paths.
    program.credentials.iter().try_for_each(Credentials::assume).map_err(during(StartStep::Identity))?;
    if let Some(folder) = &plan.scratch {
        rustix::fs::mkdir(folder.as_c_str(), Mode::RWXU).map_err(during(StartStep::Scratch))?;
    }
    rustix::process::umask(Mode::from_raw_mode(program.umask));
    rustix::process::chdir(program.folder.as_c_str()).map_err(during(StartStep::Folder))?;
    connect_input(&program.source).map_err(during(StartStep::Input))?;
    plan.input
        .iter()
        .try_for_each(|path| dup2_stdin(&*open(path, OFlags::RDONLY)?))
        .map_err(during(StartStep::Input))?;
    redirect(&plan.stdout, |fd| dup2_stdout(fd)).map_err(during(StartStep::Output))?;
    redirect(&plan.stderr, |fd| dup2_stderr(fd)).map_err(during(StartStep::Error))?;
    // Last, since a low limit on open files would keep it from opening its own.
    let mut limits = program.limits.iter();
    limits
        .try_for_each(|(resource, limit)| rustix::process::setrlimit(*resource, *limit))
        .map_err(during(StartStep::Limits))
}

fn confine(plan: &Plan) -> Result<(), Errno> {
    for entrance in &plan.cgroups {
        // SAFETY: it was open at the clone, and this process has its own copy of the table.
        rustix::io::write(unsafe { BorrowedFd::borrow_raw(*entrance) }, b"0")?;
    }
    plan.program.cores.iter().try_for_each(|cores| rustix::thread::sched_setaffinity(None, cores))?;
    // A daemon that was started nicer than the queue, and is not root's, leaves its jobs as it is itself.
    match plan.program.nice.map(|nice| rustix::process::setpriority_process(None, nice.into())) {
        None | Some(Err(Errno::ACCESS)) => Ok(()),
        Some(result) => result,
    }
}

/// Left for `execve` to close: dropping it would call the C library.
fn open(path: &CStr, flags: OFlags) -> Result<ManuallyDrop<OwnedFd>, Errno> {
    rustix::fs::open(path, flags | OFlags::CLOEXEC | OFlags::NOCTTY, Mode::from_raw_mode(0o666)).map(ManuallyDrop::new)
}

/// No task writes before it has been through here, so nothing of this job's is ever wiped out.
fn empty_once(file: BorrowedFd, witness: BorrowedFd) -> Result<(), Errno> {
    rustix::fs::flock(witness, FlockOperation::LockExclusive)?;
    if rustix::fs::fstat(witness)?.st_size == 0 {
        // A device or a FIFO cannot be emptied, and need not be.
        let _ = rustix::fs::ftruncate(file, 0);
        rustix::fs::ftruncate(witness, 1)?;
        rustix::fs::fsync(witness)?;
    }
    rustix::fs::flock(witness, FlockOperation::Unlock)
}

fn connect_input(source: &Source) -> Result<(), Errno> {
    match source {
        Source::Inherited => Ok(()),
        Source::Pipe(path) => dup2_stdin(&*open(path, OFlags::RDONLY)?),
        Source::Terminal(path) => {
            let terminal = open(path, OFlags::RDWR)?;
            rustix::process::ioctl_tiocsctty(&*terminal)?;
            dup2_stdin(&*terminal).and(dup2_stdout(&*terminal)).and(dup2_stderr(&*terminal))
        }
    }
}

fn redirect(sink: &Sink, install: impl Fn(BorrowedFd) -> Result<(), Errno>) -> Result<(), Errno> {
    match sink {
        Sink::Inherited => Ok(()),
        Sink::SameAsStdout => install(stdout()),
        // SAFETY: it was open at the clone, and this process has its own copy of the table.
        Sink::Descriptor(number) => install(unsafe { BorrowedFd::borrow_raw(*number) }),
        Sink::File { path, folders, emptying } => {
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::APPEND;
            let flags = if matches!(emptying, Emptying::Always) { flags | OFlags::TRUNC } else { flags };
            let file = match open(path, flags) {
                Err(Errno::NOENT) => {
                    folders.iter().try_for_each(|folder| {
                        match rustix::fs::mkdir(folder.as_c_str(), Mode::from_raw_mode(0o777)) {
                            Err(Errno::EXIST) => Ok(()),
                            result => result,
                        }
                    })?;
                    open(path, flags)
                }
                file => file,
            }?;
            if let Emptying::Once(witness) = emptying {
                empty_once(file.as_fd(), witness.as_fd())?;
            }
            install(file.as_fd())
        }
    }
}

/// Returns only if no candidate could be run.
fn execute(shared: &Shared) -> Failure {
    let mut failure = (StartStep::Program, Errno::NOENT);
    for path in &shared.plan.program.candidates {
        // SAFETY: the path is a C string, and both lists are of C strings and end with a null.
        let result =
            unsafe { syscall!(Sysno::execve, path.as_ptr(), shared.arguments.as_ptr(), shared.environment.as_ptr()) };
        match result.map_or_else(|errno| Errno::from_raw_os_error(errno.into_raw()), |_| Errno::INVAL) {
            Errno::NOENT | Errno::NOTDIR => {}
            Errno::ACCESS => failure.1 = Errno::ACCESS,
            errno => return (StartStep::Program, errno),
        }
    }
    let exists = |path: &CString| rustix::fs::access(path.as_c_str(), Access::EXISTS).is_ok();
    if failure.1 == Errno::NOENT && shared.plan.program.candidates.iter().any(exists) {
        failure.0 = StartStep::Interpreter;
    }
    failure
}
