//! Copying a job's files between hosts, with their owner's rights. Nothing is put in place before
//! the whole of it has arrived unchanged.

use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use qyard_model::{Bytes, FolderId};
use rustix::fs::Access;

use crate::seal::{Sealer, Unsealer};
use crate::{Doing, home, machine};

const RECEIVING: &str = ".qyard-receiving-";
const PIECE_BYTES: usize = 256 << 10;

/// Of a folder that the caller can enter.
pub fn folder_id(folder: &Path) -> io::Result<FolderId> {
    let found = fs::metadata(folder.join("."))?;
    rustix::fs::access(folder, Access::EXEC_OK)?;
    Ok(FolderId {
        inode: found.ino(),
        is_on_network: home::is_on_network(folder),
        disk: (machine::boot_id()?, found.dev()),
    })
}

/// The paths and all that is in them, each with whether it is a link. A link that is named itself is followed.
fn contents(folder: &Path, paths: impl Iterator<Item = PathBuf>) -> io::Result<Vec<(PathBuf, bool)>> {
    let (mut found, mut left) = (Vec::new(), Vec::from_iter(paths.map(|path| (path, true))));
    while let Some((path, is_named)) = left.pop() {
        let whole = folder.join(&path);
        let kind =
            if is_named { whole.metadata() } else { whole.symlink_metadata() }.doing("read", &whole)?.file_type();
        if kind.is_dir() {
            for entry in fs::read_dir(&whole).doing("read", &whole)? {
                let name = entry?.file_name();
                left.extend((!name.as_bytes().starts_with(RECEIVING.as_bytes())).then(|| (path.join(name), false)));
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

/// Writes a sealed archive. `begin` is called once it is known that all can be read.
pub(crate) fn pack<W: Write>(
    folder: &Path,
    paths: &[Bytes],
    may_be_missing: bool,
    begin: impl FnOnce() -> io::Result<W>,
) -> io::Result<()> {
    let wanted =
        paths.iter().map(|path| path.as_path().to_owned()).filter(|path| !may_be_missing || folder.join(path).exists());
    let entries = contents(folder, wanted)?;
    let mut archive = tar::Builder::new(BufWriter::with_capacity(PIECE_BYTES, Sealer::new(begin()?)));
    for (path, is_link) in entries {
        archive.follow_symlinks(!is_link);
        archive.append_path_with_name(folder.join(&path), &path).doing("read", &folder.join(&path))?;
    }
    archive.into_inner()?.into_inner()?.finish()
}

/// Takes only `paths` out of a sealed archive, and returns those that it did not have.
pub(crate) fn unpack(source: impl Read, folder: &Path, paths: &[Bytes]) -> io::Result<Vec<Bytes>> {
    let porch = tempfile::Builder::new().prefix(RECEIVING).tempdir_in(folder).doing("write in", folder)?;
    let mut archive = tar::Archive::new(io::BufReader::with_capacity(PIECE_BYTES, Unsealer::new(source)));
    archive.unpack(porch.path()).map_err(|error| {
        let cause = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source()).last();
        io::Error::other(format!("cannot write in {}: {}", folder.display(), cause.unwrap_or(&error)))
    })?;
    io::copy(&mut archive.into_inner(), &mut io::sink())?;
    // A link on the way could lead out of the porch, to files that were never sent.
    let inside = porch.path().canonicalize()?;
    let has_come =
        |path: &&Bytes| inside.join(path.as_path()).canonicalize().is_ok_and(|real| real.starts_with(&inside));
    let (come, missing): (Vec<_>, Vec<_>) = paths.iter().partition(has_come);
    for (path, _) in contents(&inside, come.into_iter().map(|path| path.as_path().to_owned()))? {
        let (from, to) = (inside.join(&path), folder.join(&path));
        // One path may lie within another, and have been moved already.
        let Ok(kind) = from.symlink_metadata().map(|found| found.file_type()) else { continue };
        let parent = if kind.is_dir() { &to } else { to.parent().unwrap_or(folder) };
        fs::create_dir_all(parent).doing("create", parent)?;
        if kind.is_file() {
            File::open(&from)?.sync_all().doing("write", &to)?;
        }
        if !kind.is_dir() {
            fs::rename(&from, &to).doing("write", &to)?;
        }
        File::open(parent).and_then(|parent| parent.sync_all()).doing("write in", parent)?;
    }
    Ok(missing.into_iter().cloned().collect())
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
    let mut file =
        File::options().create(true).write(true).append(append).truncate(!append).open(path).doing("write", path)?;
    // So that the output of one task stays together. Not every file system has locks.
    let _ = file.lock();
    io::copy(&mut whole, &mut file).doing("write", path)?;
    if file.metadata()?.is_file() { file.sync_all().doing("write", path) } else { Ok(()) }
}

pub(crate) fn empty(path: &Path) -> io::Result<()> {
    if path.is_file() { File::create(path).map(drop).doing("empty", path) } else { Ok(()) }
}
