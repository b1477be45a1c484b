//! Copying a job's files between hosts, with their owner's rights. Nothing is put in place before
//! the whole of it has arrived unchanged.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Component, Path, PathBuf};

use qyard_model::{Bytes, FolderId};
use rustix::fs::Access;

use crate::seal::{Sealer, Unsealer};
use crate::{Doing, home, machine, scratch};

const RECEIVING: &str = ".qyard-receiving-";
/// In a work folder, how each file was when it had been staged in. In an archive, which of the named paths still are so.
const UNCHANGED: &str = ".qyard-receiving-unchanged";
const PIECE_BYTES: usize = 256 << 10;

/// Of a folder that the caller can enter, or of a file.
pub fn folder_id(folder: &Path) -> io::Result<FolderId> {
    let found = fs::metadata(folder)?;
    rustix::fs::access(folder, if found.is_dir() { Access::EXEC_OK } else { Access::EXISTS })?;
    let born =
        found.created().ok().and_then(|at| at.duration_since(std::time::UNIX_EPOCH).ok()).map(|since| since.as_secs());
    Ok(FolderId {
        inode: found.ino(),
        born,
        is_on_network: home::is_on_network(folder),
        disk: (machine::boot_id()?, found.dev()),
    })
}

fn plain(path: &Path) -> PathBuf {
    path.components().filter(|part| *part != Component::CurDir).collect()
}

/// The paths and all that is in them, once each and with whether it is a link. A link that is named, or
/// that leads to what is, is followed.
fn contents(folder: &Path, paths: impl Iterator<Item = PathBuf>) -> io::Result<Vec<(PathBuf, bool)>> {
    let (mut found, mut seen, mut left) = (Vec::new(), BTreeSet::new(), Vec::from_iter(paths));
    let followed: BTreeSet<_> = left.iter().flat_map(|path| path.ancestors().map(plain)).collect();
    while let Some(path) = left.pop() {
        let is_named = followed.contains(&plain(&path));
        if is_named && !seen.insert(plain(&path)) {
            continue;
        }
        let whole = folder.join(&path);
        let kind =
            if is_named { whole.metadata() } else { whole.symlink_metadata() }.doing("read", &whole)?.file_type();
        if kind.is_dir() {
            for entry in fs::read_dir(&whole).doing("read", &whole)? {
                let name = entry?.file_name();
                left.extend((!name.as_bytes().starts_with(RECEIVING.as_bytes())).then(|| path.join(name)));
            }
        } else if kind.is_file() {
            rustix::fs::access(&whole, Access::READ_OK).doing("read", &whole)?;
        } else if is_named {
            return Err(io::Error::other(format!("{} is neither a file nor a folder", whole.display())));
        } else if !kind.is_symlink() {
            continue;
        }
        found.push((path, kind.is_symlink()));
    }
    Ok(found)
}

/// Any change to a file changes this.
fn stamp(folder: &Path, path: &Path) -> Option<Vec<u8>> {
    let found = folder.join(path).symlink_metadata().ok().filter(|found| !found.is_dir())?;
    let times = [found.mtime(), found.mtime_nsec(), found.ctime(), found.ctime_nsec()];
    let path = plain(path);
    Some([format!("{} {} {times:?} ", found.ino(), found.len()).as_bytes(), path.as_os_str().as_bytes()].concat())
}

fn joined(items: impl Iterator<Item = Vec<u8>>) -> Vec<u8> {
    items.flat_map(|item| item.into_iter().chain([0])).collect()
}

fn read_unchanged(folder: &Path) -> BTreeSet<Vec<u8>> {
    let list = folder.join(UNCHANGED);
    let list = list.symlink_metadata().is_ok_and(|found| found.is_file()).then(|| fs::read(list).ok()).flatten();
    list.unwrap_or_default().split(|byte| *byte == 0).map(Into::into).collect()
}

/// Writes a sealed archive. What was staged in and has not changed is left out, or it could replace a newer
/// file of another task's. `begin` is called once it is known that all can be read.
pub(crate) fn pack<W: Write>(
    folder: &Path,
    paths: &[Bytes],
    may_be_missing: bool,
    begin: impl FnOnce() -> io::Result<W>,
) -> io::Result<()> {
    fs::metadata(folder).doing("read", folder)?;
    let wanted =
        paths.iter().map(|path| path.as_path().to_owned()).filter(|path| !may_be_missing || folder.join(path).exists());
    let staged_in = if may_be_missing { read_unchanged(folder) } else { BTreeSet::new() };
    let is_unchanged =
        |path: &Path| !staged_in.is_empty() && stamp(folder, path).is_some_and(|stamp| staged_in.contains(&stamp));
    let mut entries = contents(folder, wanted)?;
    // The stamp of a link says nothing of the file that it is followed to.
    let is_unchanged = |path: &Path, is_link: bool| folder.join(path).is_symlink() == is_link && is_unchanged(path);
    entries.retain(|(path, is_link)| !is_unchanged(path, *is_link));
    let mut archive = tar::Builder::new(BufWriter::with_capacity(PIECE_BYTES, Sealer::new(begin()?)));
    let (unchanged, mut header) = (
        joined(paths.iter().filter(|path| is_unchanged(path.as_path(), false)).map(|path| path.0.clone())),
        tar::Header::new_gnu(),
    );
    header.set_size(unchanged.len() as u64);
    header.set_mode(0o600);
    archive.append_data(&mut header, UNCHANGED, &unchanged[..])?;
    for (path, is_link) in entries {
        append(&mut archive, &folder.join(&path), &path, is_link).doing("read", &folder.join(&path))?;
    }
    archive.into_inner()?.into_inner()?.finish()
}

/// A file is taken at the size that it has now, even if it grows meanwhile.
fn append(archive: &mut tar::Builder<impl Write>, whole: &Path, name: &Path, is_link: bool) -> io::Result<()> {
    let (found, mut header) =
        (if is_link { whole.symlink_metadata() } else { whole.metadata() }?, tar::Header::new_gnu());
    header.set_metadata(&found);
    // Or the copy could be neither moved into place nor removed.
    header.set_mode(found.mode() | if found.is_dir() { 0o700 } else { 0o400 });
    if is_link {
        return archive.append_link(&mut header, name, fs::read_link(whole)?);
    } else if found.is_dir() {
        return archive.append_data(&mut header, name, io::empty());
    }
    let mut content = File::open(whole)?.take(found.len());
    archive.append_data(&mut header, name, &mut content)?;
    if content.limit() == 0 { Ok(()) } else { Err(io::Error::other("it has shrunk meanwhile")) }
}

/// Where an archive is unpacked before anything is put in place.
struct Porch(PathBuf);

impl Drop for Porch {
    fn drop(&mut self) {
        scratch::remove_own(&self.0);
    }
}

/// Takes only `paths` out of a sealed archive. Returns those that it lacked, and the links that it left
/// out: into a user's own folder, another host must not bring one that a later write could leave it by.
pub(crate) fn unpack(
    source: impl Read,
    folder: &Path,
    paths: &[Bytes],
    is_users_own: bool,
) -> io::Result<[Vec<Bytes>; 2]> {
    let porch = tempfile::Builder::new().prefix(RECEIVING).tempdir_in(folder).doing("write in", folder)?;
    let Porch(inside) = &Porch(porch.keep().canonicalize()?);
    let mut archive = tar::Archive::new(io::BufReader::with_capacity(PIECE_BYTES, Unsealer::new(source)));
    archive.unpack(inside).map_err(|error| {
        let cause = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source()).last();
        io::Error::other(format!("cannot write in {}: {}", folder.display(), cause.unwrap_or(&error)))
    })?;
    io::copy(&mut archive.into_inner(), &mut io::sink())?;
    // What is named is never sent as a link, nor through one.
    let has_come = |path: &&Bytes| {
        inside.join(path.as_path()).canonicalize().is_ok_and(|real| real == inside.join(path.as_path()))
    };
    let unchanged = read_unchanged(inside);
    let (come, missing): (Vec<_>, Vec<_>) =
        paths.iter().filter(|path| !unchanged.contains(&path.0)).partition(has_come);
    let (mut left_out, mut changed) = (Vec::new(), BTreeSet::new());
    let leads_down = |link: &Path| {
        fs::read_link(link)
            .is_ok_and(|to| to.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)))
    };
    for (path, is_link) in contents(inside, come.into_iter().map(|path| path.as_path().to_owned()))? {
        let (from, to) = (inside.join(&path), folder.join(&path));
        // One path may lie within another, and have been moved already.
        let Ok(found) = from.symlink_metadata() else { continue };
        let parent = to.parent().filter(|_| to != folder).unwrap_or(folder);
        if changed.insert(parent.to_owned()) {
            fs::create_dir_all(parent).doing("create", parent)?;
        }
        if is_link && is_users_own && !leads_down(&from) {
            left_out.extend((fs::read_link(&to).ok() != fs::read_link(&from).ok()).then(|| path.into()));
        } else if found.is_dir() {
            fs::DirBuilder::new()
                .recursive(true)
                .mode(found.mode() & 0o777)
                .create(to.components().as_path())
                .doing("create", &to)?;
        } else {
            (!is_link && is_users_own).then(|| File::open(&from)?.sync_all()).transpose().doing("write", &to)?;
            fs::rename(&from, &to).doing("write", &to)?;
        }
    }
    if !is_users_own {
        let all = contents(folder, [PathBuf::from(".")].into_iter())?;
        fs::write(folder.join(UNCHANGED), joined(all.iter().filter_map(|(path, _)| stamp(folder, path))))
            .doing("write in", folder)?;
    }
    // The sender deletes its copy once it is told that this is done.
    changed
        .iter()
        .filter(|_| is_users_own)
        .try_for_each(|parent| File::open(parent)?.sync_all().doing("write in", parent))?;
    Ok([missing.into_iter().cloned().collect(), left_out])
}

/// A job's own folder on a host that does not share the one that it was submitted in.
pub(crate) fn make_work_folder(folder: &Path) -> io::Result<()> {
    match fs::DirBuilder::new().mode(0o700).create(folder) {
        Err(error)
            if error.kind() == io::ErrorKind::AlreadyExists
                && folder.symlink_metadata()?.uid() == machine::user().0 =>
        {
            Ok(())
        }
        result => result.doing("create", folder),
    }
}

/// Puts a sealed stream into an output file, as the job would have itself.
pub(crate) fn write_output(source: impl Read, path: &Path, append: bool) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder).doing("create", folder)?;
    let mut whole = tempfile::tempfile_in(folder).doing("write in", folder)?;
    io::copy(&mut io::BufReader::with_capacity(PIECE_BYTES, Unsealer::new(source)), &mut whole).doing("write", path)?;
    whole.rewind()?;
    let mut file = File::options()
        .create(true)
        .write(true)
        .append(append)
        .truncate(!append)
        .custom_flags(libc::O_NONBLOCK)
        .open(path)
        .doing("write", path)?;

    io::copy(&mut whole, &mut file).doing("write", path)?;
    if file.metadata()?.is_file() { file.sync_all().doing("write", path) } else { Ok(()) }
}

pub(crate) fn empty(path: &Path) -> io::Result<()> {
    if path.is_file() { File::create(path).map(drop).doing("empty", path) } else { Ok(()) }
}
