//! Rebuilding the core from the store and the journals: at start-up, and after a failed commit.

use qyard_core::{Core, Fate};
use qyard_host::{journal, machine};
use qyard_model::{Refusal, Time};
use qyard_store::{Error, Result, Store};

use super::Engine;
use super::links::{News, remains};

const BOOT_KEY: &str = "boot_id";

impl Engine {
    pub(super) fn recover(&mut self, now: Time) -> Result<()> {
        self.store.roll_back()?;
        let (snapshot, damaged) = self.store.load(now)?;
        for job in damaged {
            tracing::error!("job {job} is set aside: its record is damaged");
        }
        let home = self.site.home.clone();
        self.setup = self.site.setup();
        let terms = (self.setup.config.clone(), self.setup.capacity.clone());
        // A store that was rebuilt may have lost it.
        self.setup.record.save(&mut self.store)?;
        let mut core = Core::restore(now, terms, snapshot, &journal::list(&home)?, self.links.last_id(), &*self.store)?;
        core.set_signals_since(self.store.meta("signals_since")?.and_then(|text| text.parse().ok()).map(Time));
        let shepherds = core.shepherds();
        self.core = Some(core);
        self.introduce_cluster(now)?;

        // The new boot id is committed together with the losses that it implies.
        let boot_id = machine::boot_id()?;
        let has_rebooted = self.store.meta(BOOT_KEY)?.as_ref() != Some(&boot_id);
        if has_rebooted {
            self.store.set_meta(BOOT_KEY, &boot_id)?;
        }
        for id in shepherds {
            // A held lock outweighs a boot id, which a damaged store may have lost.
            let contents = if journal::is_shepherd_alive(&home, id)? { None } else { Some(journal::read(&home, id)?) };
            // What ended while no daemon ran is known before the first request is answered.
            match contents {
                Some(contents) if has_rebooted => {
                    self.hear(now, id, News { fate: Some(Fate::Rebooted), ..remains(&self.site, id, contents) })
                }
                Some(contents) if contents.is_whole && contents.unfinished().is_none() => {
                    self.hear(now, id, remains(&self.site, id, contents))
                }
                _ => self.links.adopt(id),
            }
        }
        self.is_reloaded = true;
        self.has_notices = self.store.has_notices()?;
        self.has_parcels = !self.store.parcels(0, 1)?.is_empty();
        if self.store.has_guests_to_prune()? {
            self.prune_guests_soon();
        }
        machine::release_memory();
        Ok(())
    }

    /// Drops the open transaction with all that waited for it, and the core that was ahead of it.
    /// Shepherds lose their connection, finish what they run and keep the results in their journals.
    pub(super) fn abandon(&mut self, error: &Error) {
        let database = self.site.home.database();
        let message =
            format!("cannot use the job store {}: {error}; no job is lost, and it is tried again", database.display());
        let refusal = Refusal::unavailable(&message);
        self.trouble.store_failed(message);
        let _ = self.store.roll_back();
        self.core = None;
        self.commit_by = None;
        self.links.drop_all();
        self.peers = Default::default();
        self.prune_guests_at = None;
        self.orders.clear();
        self.forgotten.clear();
        self.changed.clear();
        self.answers.drain(..).for_each(|answer| answer(Some(&refusal)));
        for (reply, _) in std::mem::take(&mut self.tickets).into_values() {
            let _ = reply.send(Err(refusal.clone()));
        }
        if error.is_corruption() || self.store.has_met_corruption() {
            match self.salvage() {
                Ok(kept) => tracing::error!(
                    "the store was rebuilt from what could be read; the damaged file is {}",
                    kept.display()
                ),
                Err(error) => tracing::error!("the store cannot be rebuilt: {error}"),
            }
        }
    }

    fn salvage(&mut self) -> Result<std::path::PathBuf> {
        let database = self.site.home.database();
        self.site.spare_readers().clear();
        let kept = qyard_store::salvage(&database, &self.store)?;
        self.store = Store::open(&database)?;
        self.trouble = Default::default();
        self.commit_by = Some(std::time::Instant::now());
        Ok(kept)
    }
}
