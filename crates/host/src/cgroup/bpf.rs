//! v2 has no file for devices: it asks a program that is attached to the group.
//!
//! The numbers and layouts are those of the kernel's `linux/bpf.h`.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::path::Path;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

const PROG_LOAD: libc::c_long = 5;
const PROG_ATTACH: libc::c_long = 8;
const PROG_TYPE_CGROUP_DEVICE: u32 = 15;
const CGROUP_DEVICE: u32 = 6;
/// The programs of the groups above still have their say, and none below can replace this one.
const F_ALLOW_MULTI: u32 = 2;
const DEVCG_DEV_CHAR: u32 = 2;

const LOAD_WORD: u8 = 0x61;
const AND: u8 = 0x57;
const MOVE: u8 = 0xb7;
const SKIP_IF_EQUAL: u8 = 0x15;
const SKIP_UNLESS_EQUAL: u8 = 0x55;
const EXIT: u8 = 0x95;

#[repr(C)]
struct Instruction {
    code: u8,
    registers: u8,
    offset: i16,
    constant: u32,
}

fn instruction(code: u8, to: u8, from: u8, offset: i16, constant: u32) -> Instruction {
    let registers = if cfg!(target_endian = "little") { from << 4 | to } else { to << 4 | from };
    Instruction { code, registers, offset, constant }
}

fn assemble(denied: &[(u32, u32)]) -> Vec<Instruction> {
    // The request is three words: the kind of device in the low half of the first, major and minor.
    let [verdict, request, kind, major, minor] = [0, 1, 2, 3, 4];
    let answer =
        |is_allowed: bool| [instruction(MOVE, verdict, 0, 0, is_allowed.into()), instruction(EXIT, 0, 0, 0, 0)];
    let mut program = vec![
        instruction(LOAD_WORD, kind, request, 0, 0),
        instruction(LOAD_WORD, major, request, 4, 0),
        instruction(LOAD_WORD, minor, request, 8, 0),
        instruction(AND, kind, 0, 0, 0xffff),
        instruction(SKIP_IF_EQUAL, kind, 0, 2, DEVCG_DEV_CHAR),
    ];
    program.extend(answer(true));
    for device in denied {
        program.push(instruction(SKIP_UNLESS_EQUAL, major, 0, 3, device.0));
        program.push(instruction(SKIP_UNLESS_EQUAL, minor, 0, 2, device.1));
        program.extend(answer(false));
    }
    program.extend(answer(true));
    program
}

/// The start of `bpf_attr` for `PROG_LOAD`. The kernel takes the rest as zero.
#[repr(C)]
struct Load {
    kind: u32,
    length: u32,
    instructions: u64,
    licence: u64,
}

#[repr(C)]
struct Attach {
    group: RawFd,
    program: RawFd,
    kind: u32,
    flags: u32,
}

fn load(program: &[Instruction]) -> io::Result<OwnedFd> {
    let request = Load {
        kind: PROG_TYPE_CGROUP_DEVICE,
        length: u32::try_from(program.len()).map_err(io::Error::other)?,
        instructions: program.as_ptr().expose_provenance() as u64,
        licence: c"MIT OR Apache-2.0".as_ptr().expose_provenance() as u64,
    };
    // SAFETY: the kernel only reads the request, and the instructions and string that it points to.
    match unsafe { libc::syscall(libc::SYS_bpf, PROG_LOAD, &raw const request, size_of::<Load>()) } {
        ..0 => Err(io::Error::last_os_error()),
        // SAFETY: the descriptor is new, and nothing else owns it.
        descriptor => Ok(unsafe { OwnedFd::from_raw_fd(descriptor as RawFd) }),
    }
}

/// Before Linux 5.11 all of a user's programs count as locked memory, of which the usual limit
/// holds sixteen. Jobs must not inherit the higher one.
fn load_past_limit(program: &[Instruction]) -> io::Result<OwnedFd> {
    let usual = getrlimit(Resource::Memlock);
    setrlimit(Resource::Memlock, Rlimit { current: None, maximum: None })?;
    let loaded = load(program);
    setrlimit(Resource::Memlock, usual)?;
    loaded
}

/// The program lasts as long as the group.
pub(super) fn deny_devices(group: &Path, denied: &[(u32, u32)]) -> io::Result<()> {
    let (group, instructions) = (File::open(group)?, assemble(denied));
    let program = match load(&instructions) {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => load_past_limit(&instructions),
        // A signal came while the kernel was checking it.
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => load(&instructions),
        loaded => loaded,
    }?;
    let request =
        Attach { group: group.as_raw_fd(), program: program.as_raw_fd(), kind: CGROUP_DEVICE, flags: F_ALLOW_MULTI };
    // SAFETY: the kernel only reads the request, which has no pointers.
    match unsafe { libc::syscall(libc::SYS_bpf, PROG_ATTACH, &raw const request, size_of::<Attach>()) } {
        ..0 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}
