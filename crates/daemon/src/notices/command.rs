//! Running users' own commands when their jobs end: as the user, one at a time for each, and at most once.

use std::collections::HashMap;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use qyard_host::accounts::Identity;
use qyard_host::errand::{self, Errand, Task};
use qyard_model::api::EventKind;
use qyard_model::ledger::Job;
use qyard_model::{Bytes, Channel, Environment, Exit, Notice, Outcome, UserId};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::{mpsc, watch};

use super::{next_page, note_failure};
use crate::engine::Input;
use crate::site::Site;

const TIME_LIMIT: Duration = Duration::from_secs(300);
const LISTEN_EVERY: Duration = Duration::from_millis(20);
const RETRY_EVERY: Duration = Duration::from_secs(5);

pub(super) async fn run_all(site: Arc<Site>, mut news: watch::Receiver<()>) {
    let (mut last, mut lines) = (0, HashMap::<UserId, mpsc::UnboundedSender<_>>::new());
    while news.changed().await.is_ok() {
        while let Some(page) = next_page(&site, Channel::Command, &mut last).await {
            for (number, notice) in page {
                if let Ok(Some(job)) = site.read_committed(move |_, reader| Ok(reader.find_job(notice.job)?)).await {
                    let _ =
                        lines.entry(job.owner).or_insert_with(|| start_line(site.clone())).send((number, notice, job));
                }
            }
        }
    }
}

fn start_line(site: Arc<Site>) -> mpsc::UnboundedSender<(i64, Notice, Job)> {
    let (line, mut waiting) = mpsc::unbounded_channel::<(i64, Notice, Job)>();
    tokio::spawn(async move {
        while let Some((number, notice, job)) = waiting.recv().await {
            let identity = loop {
                let account = if site.is_shared { site.directory.account(job.owner).await.map(Some) } else { Ok(None) };
                if let Ok(account) = account
                    && site.ask(|reply| Input::Delivered(number, reply)).await.is_ok()
                {
                    break account.map(|account| Identity::new(&account, job.group));
                }
                tokio::time::sleep(RETRY_EVERY).await;
            };
            if let Err(error) = run(&site, notice, job, identity).await {
                note_failure(&site, notice.job, EventKind::OnEndFailed, &format!("{error:#}"));
            }
        }
    });
    line
}

async fn run(site: &Arc<Site>, notice: Notice, job: Job, identity: Option<Identity>) -> Result<()> {
    let id = job.id;
    let stored =
        site.read_committed(move |_, reader| Ok((reader.spec(id)?, reader.name(id)?, reader.environment(id)?)));
    let (spec, name, Environment(Bytes(mut block))) = stored.await?;
    let Some(line) = spec.on_end else { return Ok(()) };
    // An array that has succeeded has no outcome of its own, and a job may have been retried since.
    let outcome = job.outcome.unwrap_or(Outcome { exit: Some(Exit::Code(0)), reason: None });
    let queue = site.setup().config.queue_names.name(job.queue).to_owned();
    let told = [
        format!("QYARD_STATE={}", notice.state),
        format!("QYARD_JOB_ID={}", site.standing().id(id)),
        format!("QYARD_QUEUE={queue}"),
        format!("QYARD_HOST={}", site.standing().name),
    ];
    let no_gpus = (site.is_shared && !site.setup().capacity.gpus.is_empty()).then(|| "CUDA_VISIBLE_DEVICES=".into());
    let told = outcome.variables().into_iter().chain(told).chain(no_gpus).map(String::into_bytes);
    told.chain([[b"QYARD_JOB_NAME=", &*name].concat()]).for_each(|entry| block.extend(entry.into_iter().chain([0])));

    let task = Task::Run { line, folder: spec.folder, umask: spec.umask, environment: Environment(Bytes(block)) };
    let (command, input) = Errand { identity, task }.command();
    let mut process = tokio::process::Command::from(command).stdout(Stdio::null()).spawn()?;
    let (mut stdin, mut stderr) = process.stdin.take().zip(process.stderr.take()).context("it has no pipes")?;
    let (leader, mut said) = (process.id().unwrap_or(0), Vec::new());
    let listen = async {
        let _ = stdin.write_all(&input).await;
        while stderr.read_buf(&mut said).await.is_ok_and(|count| count > 0) {
            said.drain(..said.len().saturating_sub(1024));
            said.reserve(64 << 10);
            // One that never stops talking must not keep the daemon busy.
            tokio::time::sleep(LISTEN_EVERY).await;
        }
        std::future::pending().await
    };
    let status = tokio::select! {
        biased;
        status = listen => status,
        status = tokio::time::timeout(TIME_LIMIT, process.wait()) => status,
    };
    let Ok(status) = status else {
        errand::kill_group(leader);
        bail!("it was killed after {} minutes", TIME_LIMIT.as_secs() / 60);
    };
    // What it said last may have come during a pause.
    let _ = tokio::time::timeout(LISTEN_EVERY, stderr.take(64 << 10).read_to_end(&mut said)).await;
    match (status?, String::from_utf8_lossy(&said).trim().lines().last()) {
        (status, _) if status.success() => Ok(()),
        (status, Some(last_words)) => bail!("{status}; {last_words}"),
        (status, None) => bail!("{status}"),
    }
}
