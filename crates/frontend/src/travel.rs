//! What a job needs in order to run on a host that may not see its files.

use std::path::Path;

use anyhow::{Result, ensure};
use qyard_host::{Home, staging};
use qyard_model::api::JobOptions;
use qyard_model::{Landmark, OutputPattern};

use crate::Usage;

/// Makes staged paths relative to the job's folder, and notes by what another host can tell that it shares the files.
pub fn prepare_for_travel(home: &Home, job: &mut JobOptions) -> Result<()> {
    let folder = job.folder.as_ref().map(|folder| folder.as_path());
    for OutputPattern(path) in job.stage_in.iter_mut().chain(&mut job.stage_out) {
        let within = folder.and_then(|folder| path.as_path().strip_prefix(folder).ok()).unwrap_or(path.as_path());
        ensure!(within.is_relative(), Usage(format!("cannot stage {path}: give a path within the job's folder")));
        // Or the results would be thrown away with the folder that the job ran in.
        let is_pattern = path.contains(&b'*') && !path.as_path().exists();
        ensure!(
            !is_pattern,
            Usage(format!("cannot stage {path}: wildcards are not expanded, so name each file or a folder"))
        );
        *path = Path::new(".")
            .join(within)
            .components()
            .skip(usize::from(within.file_name().is_some()))
            .collect::<std::path::PathBuf>()
            .into();
    }
    if (job.output.is_some() || job.error.is_some() || job.stages()) && home.cluster_sign().exists() {
        let files =
            job.output.iter().chain(&job.error).map(|file| folder.unwrap_or(Path::new("")).join(file.0.as_path()));
        let folders = files
            .filter(|file| file.is_absolute())
            .filter_map(|file| Some(file.parent()?.to_owned()))
            .chain(folder.map(Into::into));
        // What does not exist yet will be made on the file system of what does.
        let nearest = |folder: std::path::PathBuf| {
            folder
                .ancestors()
                .find_map(|path| Some(Landmark { id: staging::folder_id(path).ok()?, path: path.to_owned().into() }))
        };
        job.landmarks = folders.filter_map(nearest).collect();
        job.landmarks.dedup();
    }
    Ok(())
}
