//! The records of custody between hosts: consignments at their home, and guests where they run.

use qyard_model::custody::{Consignment, CustodyChange, CustodySnapshot, Guest, HostRecord, Stage};
use qyard_model::{Allocation, Demand, HostId, JobId, ShepherdId, Time, UserId};
use rusqlite::params;

use crate::rows::Columns;
use crate::{Reader, Result, Store};

const LAST_LANE_KEY: &str = "last_lane";

/// A task of a guest, with something to be taken home.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Parcel {
    pub number: i64,
    pub job: JobId,
    pub position: u32,
    pub since: Time,
    pub home: HostId,
    pub owner: UserId,
}

impl Columns<'_> {
    /// What cannot be read is taken for the worst, as the host may be running the tasks.
    fn consignment(&mut self) -> Result<Consignment> {
        let (lane, host) = (ShepherdId(self.get()?), HostId(self.get().unwrap_or(HostId::SEVERAL.0)));
        let (cpus, json) = (self.get::<Option<u32>>().ok().flatten(), self.text().ok());
        let plain = cpus.map(|cpus| Allocation { demand: Demand::new(cpus, Default::default()), ..Default::default() });
        Ok(Consignment {
            lane,
            host,
            allocation: json.and_then(|json| serde_json::from_str(json).ok()).or(plain),
            stage: self.word().unwrap_or(Stage::Accepted),
            is_doubted: self.get().unwrap_or(true),
            is_unwanted: self.get().unwrap_or(false),
        })
    }

    fn guest(&mut self) -> Result<Guest> {
        Ok(Guest {
            job: JobId(self.get()?),
            home: HostId(self.get()?),
            lane: ShepherdId(self.get()?),
            origin: JobId(self.get()?),
            next: self.get()?,
            is_prompt: self.get()?,
            copies_files: self.get()?,
            is_closed: self.get()?,
            is_settled: self.get()?,
            remark: self.get()?,
            is_undelivered: self.get()?,
            over_at: self.time()?,
        })
    }
}

impl Store {
    pub(crate) fn custody(&self) -> Result<CustodySnapshot> {
        let host = |row: &mut Columns| {
            let (host, incarnation) = (HostId(row.get()?), row.get()?);
            let capacity = row.text().ok().and_then(|json| serde_json::from_str(json).ok());
            Ok((host, HostRecord { incarnation, capacity }))
        };
        Ok(CustodySnapshot {
            last_lane: self.meta(LAST_LANE_KEY)?.and_then(|text| text.parse().ok()).unwrap_or(0),
            last_guest: self.last_guest()?,
            consignments: self.all("SELECT * FROM consignments", [], |row| row.consignment())?,
            hosts: self.all("SELECT * FROM hosts", [], host)?,
            guests: self.all("SELECT * FROM guests WHERE over_at IS NULL", [], |row| row.guest())?,
            fences: self.all("SELECT * FROM fences", [], |row| Ok((HostId(row.get()?), ShepherdId(row.get()?))))?,
            parcels: self.all("SELECT job, position FROM parcels", [], |row| Ok((JobId(row.get()?), row.get()?)))?,
        })
    }
}

impl Reader {
    /// The host of a consignment, and how far it has got.
    pub fn custodian(&self, lane: ShepherdId) -> Result<Option<(HostId, Stage)>> {
        let found = self.one("SELECT * FROM consignments WHERE lane = ?", [lane.0], |row| row.consignment())?;
        Ok(found.map(|consignment| (consignment.host, consignment.stage)))
    }

    pub fn guest(&self, job: JobId) -> Result<Option<Guest>> {
        self.one("SELECT * FROM guests WHERE job = ?", [job.0], |row| row.guest())
    }

    /// Those that may have had the task of that job of that home, the latest first.
    pub fn guests_for(&self, home: HostId, origin: JobId, position: u32) -> Result<Vec<JobId>> {
        let sql = "SELECT job FROM guests WHERE home = ? AND origin = ? AND next > ? ORDER BY job DESC";
        self.all(sql, (home.0, origin.0, position), |row| row.get().map(JobId))
    }

    /// Up to `limit` that have been over since `cutoff`; since `keep_cutoff` if they have files that were not delivered.
    pub fn guests_over(&self, cutoff: Time, keep_cutoff: Time, limit: u32) -> Result<Vec<JobId>> {
        let sql = "SELECT job FROM guests WHERE over_at < iif(undelivered, ?2, ?1) LIMIT ?3";
        self.all(sql, (cutoff.0, keep_cutoff.0, limit), |row| row.get().map(JobId))
    }

    pub fn has_guests_to_prune(&self) -> Result<bool> {
        Ok(self.one("SELECT 1 FROM guests WHERE over_at IS NOT NULL AND NOT undelivered", [], |_| Ok(()))?.is_some())
    }

    /// Up to `limit` that are later than the one numbered `after`.
    pub fn parcels(&self, after: i64, limit: u32) -> Result<Vec<Parcel>> {
        let sql = "SELECT parcels.id, job, position, since, home, coalesce(owner, 0)
            FROM parcels JOIN guests USING (job) LEFT JOIN jobs ON jobs.id = job
            WHERE parcels.id > ? ORDER BY parcels.id LIMIT ?";
        self.all(sql, (after, limit), |row| {
            Ok(Parcel {
                number: row.get()?,
                job: JobId(row.get()?),
                position: row.get()?,
                since: Time(row.get()?),
                home: HostId(row.get()?),
                owner: UserId(row.get()?),
            })
        })
    }
}

impl Store {
    pub(crate) fn apply_custody(&self, change: &CustodyChange) -> Result<()> {
        match change {
            CustodyChange::Consignment(consignment) => {
                let Consignment { lane, host, allocation, stage, is_doubted, is_unwanted } = &**consignment;
                self.consigned.update(|count| count.saturating_add(1));
                let cpus = allocation.as_ref().map(|allocation| allocation.demand.cpus);
                let json = allocation.as_ref().filter(|allocation| allocation.demand.has_extras());
                let json = json.map(serde_json::to_string).transpose()?;
                self.execute(
                    "REPLACE INTO consignments VALUES (?, ?, ?, ?, ?, ?, ?)",
                    (lane.0, host.0, cpus, json, <&str>::from(stage), is_doubted, is_unwanted),
                )
            }
            CustodyChange::ConsignmentGone(lane) => self.execute("DELETE FROM consignments WHERE lane = ?", [lane.0]),
            CustodyChange::LastLane(lane) => self.execute("REPLACE INTO meta VALUES (?, ?)", (LAST_LANE_KEY, lane.0)),
            CustodyChange::Host(host, record) => {
                let capacity = record.capacity.as_ref().map(serde_json::to_string).transpose()?;
                self.execute("REPLACE INTO hosts VALUES (?, ?, ?)", (host.0, record.incarnation, capacity))
            }
            CustodyChange::Guest(guest) => self.execute(
                "REPLACE INTO guests VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                params![
                    guest.job.0,
                    guest.home.0,
                    guest.lane.0,
                    guest.origin.0,
                    guest.next,
                    guest.is_prompt,
                    guest.copies_files,
                    guest.is_closed,
                    guest.is_settled,
                    guest.remark,
                    guest.is_undelivered,
                    guest.over_at.map(|at| at.0),
                ],
            ),
            CustodyChange::Fence(home, lane) => self.execute("REPLACE INTO fences VALUES (?, ?)", (home.0, lane.0)),
            CustodyChange::Lines(job, first, lines) => self.insert_lines(*job, *first, lines),
            CustodyChange::Parcel { job, position, since } => {
                self.execute("REPLACE INTO parcels VALUES (NULL, ?, ?, ?)", (job.0, position, since.0))
            }
            CustodyChange::ParcelGone { job, position } => {
                self.execute("DELETE FROM parcels WHERE job = ? AND position = ?", (job.0, position))
            }
        }
    }
}
