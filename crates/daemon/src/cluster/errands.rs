//! Work on a user's files, with that user's rights, on this host or on the one that has them.

use std::io::Cursor;
use std::process::Stdio;
use std::sync::Arc;

use qyard_host::accounts::Identity;
use qyard_host::errand::{Errand, Task};
use qyard_model::{GroupId, HostId, Refusal, UserId, printable};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::dial::{self, Source};
use super::failed;
use super::mapping::{PERSON_HEADER, Person};
use crate::site::Site;

pub(crate) type Owner = (UserId, GroupId);

pub(crate) fn nothing() -> Source {
    Box::new(tokio::io::empty())
}

/// Gives what the errand does. Its own complaint is a `RefusalKind::Conflict`.
pub(crate) async fn run(site: &Site, owner: Owner, task: Task, input: Source) -> Result<Source, Refusal> {
    run_until(site, owner, task, input, std::future::pending()).await
}

/// At `end` its input is closed, even if it has stopped reading that.
pub(super) async fn run_until(
    site: &Site,
    (user, group): Owner,
    task: Task,
    input: Source,
    end: impl Future<Output = ()> + Send + 'static,
) -> Result<Source, Refusal> {
    let identity =
        if site.is_shared { Some(Identity::new(&*site.directory.account(user).await?, group)) } else { None };
    let (command, orders) = Errand { identity, task }.command();
    let mut process = tokio::process::Command::from(command).stdout(Stdio::piped()).spawn().map_err(failed)?;
    let (mut stdin, mut stdout) =
        process.stdin.take().zip(process.stdout.take()).ok_or_else(|| failed("it has no pipes"))?;
    // It ends by itself once both its pipes are closed.
    tokio::spawn(async move {
        stdin.write_all(&orders).await?;
        let mut input = tokio::io::BufReader::with_capacity(dial::PIECE_BYTES, input);
        tokio::select! {
            copied = tokio::io::copy_buf(&mut input, &mut stdin) => copied.map(drop),
            () = end => Ok(()),
        }
    });
    if stdout.read_u8().await.is_ok() {
        return Ok(Box::new(stdout));
    }
    let said = process.wait_with_output().await.map_err(failed)?.stderr;
    Err(Refusal::conflict(printable(said.strip_prefix(b"qyard: ").unwrap_or(&said).trim_ascii())))
}

/// The same on any host, for a user of this one.
pub(crate) async fn run_at(
    site: &Arc<Site>,
    host: HostId,
    owner: Owner,
    task: Task,
    input: Source,
) -> Result<Source, Refusal> {
    if host == HostId::HERE {
        return run(site, owner, task, input).await;
    }
    let mut line = serde_json::to_vec(&task).map_err(failed)?;
    line.push(b'\n');
    let mut request = dial::post("/peer/errand", dial::body_of(Cursor::new(line).chain(input)));
    request.headers_mut().insert(PERSON_HEADER, Person::of(site, owner.0, owner.1).await.to_header());
    Ok(dial::source_of(dial::content(dial::send(site, host, request).await?).await?))
}

/// For an errand that gives only a few words.
pub(crate) async fn words(given: Source) -> Result<String, Refusal> {
    let mut words = Vec::new();
    given.take(4096).read_to_end(&mut words).await.map_err(failed)?;
    Ok(printable(&words).into_owned())
}
