//! The daemon: it joins core, store and shepherds, and serves the API.

mod api;
mod capacity;
mod engine;
mod logging;
mod site;
mod views;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use qyard_host::{Home, background, socket};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::signal::unix::{SignalKind, signal};

use engine::{Engine, Input};
pub use site::ServeOptions;
use site::Site;

#[derive(Clone, Debug)]
pub enum Mode {
    Foreground(ServeOptions),
    /// Started by a command that found none. It takes the options of the last `serve`.
    Background,
}

pub fn serve(home: Home, mode: Mode) -> anyhow::Result<()> {
    let is_background = matches!(mode, Mode::Background);
    if is_background {
        background::detach()?;
    }
    let open_files = background::prepare_daemon()?;
    home.create()?;
    let Some(_lock) = background::lock_daemon(&home)? else {
        bail!("a daemon is already running for {}; `qyard daemon stop` stops it", home.root().display());
    };
    logging::start(&home, !is_background);

    // Requests and shepherds share one thread with the core, so a job passes no other on its way.
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        // A pool thread that times out would be the one wake-up of an idle daemon.
        .thread_keep_alive(Duration::from_secs(u32::MAX.into()))
        .build()?;
    let result = runtime.block_on(run(home, mode, open_files));
    runtime.shutdown_background();
    result.inspect_err(|error| tracing::error!("{error:#}"))
}

async fn run(home: Home, mode: Mode, open_files: Option<u64>) -> anyhow::Result<()> {
    let database = home.database();
    let mut store =
        qyard_store::Store::open(&database).with_context(|| format!("cannot open {}", database.display()))?;
    let options = match &mode {
        Mode::Foreground(options) => options.clone().remember(&mut store),
        Mode::Background => ServeOptions::recall(&store),
    };
    // First, while this process is still the only one in its cgroup.
    let cgroups = qyard_host::cgroup::discover();
    let capacity = capacity::find(&home, &options).await;
    let (site, inbox) = Site::new(home, options, capacity, cgroups, open_files);
    let site = Arc::new(site);

    // Commands that connect while the store loads wait in the socket's backlog.
    let listener = socket::listen(&site.home.socket())?;
    stop_on_signal(&site, SignalKind::terminate())?;
    stop_on_signal(&site, SignalKind::interrupt())?;
    stop_on_signal(&site, SignalKind::hangup())?;
    tokio::spawn(stop_when_unreachable(site.clone()));
    let server = tokio::spawn(api::serve(listener, site.clone())?);
    if matches!(mode, Mode::Background) {
        background::announce_ready()?;
    }
    let version = env!("CARGO_PKG_VERSION");
    tracing::info!(version, pid = std::process::id(), cpus = site.capacity.cpus, home = ?site.home.root(), "started");

    Engine::new(site, store).run(inbox).await?;
    server.abort();
    // The answers to the last commit's requests are still to be written.
    tokio::time::sleep(Duration::from_millis(5)).await;
    tracing::info!("stopped; running jobs go on");
    Ok(())
}

fn stop_on_signal(site: &Arc<Site>, kind: SignalKind) -> std::io::Result<()> {
    // Under `nohup qyard serve`, a hang-up must stay ignored.
    if kind == SignalKind::hangup() && background::ignores_hangup() {
        return Ok(());
    }
    let (mut signals, site) = (signal(kind)?, site.clone());
    tokio::spawn(async move {
        signals.recv().await;
        site.tell(Input::Stop);
    });
    Ok(())
}

/// A daemon whose socket or folder was deleted can serve nobody, and would keep out a new one.
async fn stop_when_unreachable(site: Arc<Site>) -> std::io::Result<()> {
    let mut removals = pipe::Receiver::from_owned_fd_unchecked(socket::watch_removals(site.home.run_folder())?)?;
    while site.home.socket().exists() {
        let _which = removals.read(&mut [0; 1024]).await?;
    }
    tracing::warn!("the socket was deleted");
    site.tell(Input::Stop);
    Ok(())
}
