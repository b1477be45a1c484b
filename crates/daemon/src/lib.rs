//! The daemon: it joins core, store and shepherds, and serves the API.

mod api;
mod cluster;
mod directory;
mod engine;
mod logging;
mod notices;
mod setup;
mod site;
mod views;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use qyard_host::{Home, accounts, background, machine, socket};
use qyard_model::UserId;
use qyard_store::Store;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::signal::unix::{SignalKind, signal};

use engine::{Engine, Input};
pub use setup::ServeOptions;
use setup::{Record, Setup};
use site::Site;

#[derive(Clone, Debug)]
pub struct Mode {
    /// `None` for those of the last `serve`.
    pub options: Option<ServeOptions>,
    /// For all users, and not for its owner alone.
    pub is_shared: bool,
    /// Started by a command that found none.
    pub is_background: bool,
}

pub fn serve(home: Home, mode: Mode) -> anyhow::Result<()> {
    if mode.is_shared {
        ensure!(
            machine::user() == UserId::ROOT,
            "only root can run jobs as their owners; use sudo, or leave out --shared"
        );
        accounts::check_users_are_kept_apart()?;
    }
    ensure!(mode.is_shared || !home.is_shared(), served_shared(&home));
    if mode.is_background {
        background::detach()?;
    }
    let open_files = background::prepare_daemon()?;
    if mode.is_shared {
        home.create_for_sharing()?;
    }
    home.create()?;
    let Some(_lock) = background::lock_daemon(&home)? else {
        bail!("a daemon is already running for {}; `qyard daemon stop` stops it", home.root().display());
    };
    logging::start(&home, !mode.is_background);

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
    let mut store = Store::open(&database).with_context(|| format!("cannot open {}", database.display()))?;

    // First, while this process is still the only one in its cgroup.
    let cgroups = qyard_host::cgroup::discover();
    let record = mode.options.iter().fold(Record::load(&store), Record::served_with);
    let name = record.host_name.clone().unwrap_or_else(machine::host_name);
    let standing = cluster::Standing::new(cluster::Record::load(&store), name)?;
    if let Some(given) =
        mode.options.as_ref().and_then(|options| options.name.as_ref()).filter(|given| **given != standing.name)
    {
        bail!("this host is {} to its cluster; leave that before naming it {given}", standing.name);
    }
    let setup = set_up(&home, &mode, record, &mut store).await?;
    let (site, inbox) = Site::new(home, setup, standing, cgroups, open_files);
    let site = Arc::new(site);

    // Commands that connect while the store loads wait in the socket's backlog.
    let listener = socket::listen(&site.home.socket())?;
    if site.is_shared {
        socket::open_to_all(&site.home.socket())?;
    }
    notices::deliver(&site);
    stop_on_signal(&site, SignalKind::terminate())?;
    stop_on_signal(&site, SignalKind::interrupt())?;
    stop_on_signal(&site, SignalKind::hangup())?;
    tokio::spawn(stop_when_unreachable(site.clone()));
    let server = tokio::spawn(api::serve(listener, site.clone())?);
    cluster::start(&site);
    if mode.is_background {
        background::announce_ready()?;
    }
    let version = env!("CARGO_PKG_VERSION");
    tracing::info!(version, pid = std::process::id(), cpus = site.setup().capacity.cpus, home = ?site.home.root(), "started");

    Engine::new(site, store).run(inbox).await?;
    server.abort();
    // The answers to the last commit's requests are still to be written.
    tokio::time::sleep(Duration::from_millis(5)).await;
    tracing::info!("stopped; running jobs go on");
    Ok(())
}

fn served_shared(home: &Home) -> String {
    format!(
        "{} holds the jobs of all users, so it is served only by root, with --shared; for a daemon of your own, set QYARD_HOME",
        home.root().display()
    )
}

async fn set_up(home: &Home, mode: &Mode, mut record: Record, store: &mut Store) -> anyhow::Result<Setup> {
    ensure!(mode.is_shared || !record.is_shared, served_shared(home));
    record.is_shared = mode.is_shared;
    let setup = Setup::new(record, home, None).await.map_err(|problems| anyhow!("{}", problems[0]))?;
    setup.doubts().iter().for_each(|warning| tracing::warn!("{warning}"));
    if let Err(error) = setup.record.save(store).and_then(|()| store.commit()) {
        tracing::warn!("the options cannot be saved for a daemon that starts by itself: {error}");
    }
    if mode.is_shared
        && let Some(closed) = home.share()?
    {
        tracing::warn!("other users cannot reach the daemon, as {} is closed to them", closed.display());
    }
    Ok(setup)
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
