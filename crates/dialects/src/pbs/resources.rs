//! What `-l` asks for, in the spellings of all three systems.

use anyhow::{Result, anyhow, bail, ensure};
use qyard_model::Limit;
use qyard_model::api::JobOptions;

use crate::options::{Given, Unsupported};
use crate::submission::ONE_HOST;
use crate::values::{binary_unit, clock_seconds, number, scaled, split_list};

#[derive(Default)]
pub(super) struct Request {
    pub(super) job: JobOptions,
    /// The lines of the node file, or 0 for one for each CPU.
    pub(super) ranks: u32,
    /// For OpenMP, where PBS Pro would set that.
    pub(super) threads: Option<u32>,
    pub(super) is_exclusive: bool,
    chunks: u32,
    is_scattered: bool,
    memory_per_cpu: Option<u64>,
    virtual_memory: Option<u64>,
}

/// In bytes without a unit. A word has eight.
fn size(text: &str) -> Option<u64> {
    scaled(text, |unit| {
        let (scale, each) = unit
            .strip_suffix(['w', 'W'])
            .map_or((unit.strip_suffix(['b', 'B']).unwrap_or(unit), 1), |scale| (scale, 8));
        Some(if scale.is_empty() { 1 } else { binary_unit(scale)? } * each)
    })
}

/// Torque has days before the hours.
fn seconds(text: &str) -> Option<f64> {
    let (days, rest) = text.split_once(':').filter(|_| text.matches(':').count() == 3).unwrap_or(("0", text));
    Some(f64::from(number::<u32>(days)?) * 86400.0 + clock_seconds(rest)?)
}

fn read<T>(name: &str, value: &str, read: impl Fn(&str) -> Option<T>) -> Result<T> {
    read(value).ok_or_else(|| anyhow!("{name} cannot be \"{value}\""))
}

impl Request {
    pub(super) fn of(given: &Given) -> Result<Self> {
        let mut request = Self::default();
        let of_host =
            [("cpunum-lhost", "ncpus"), ("gpunum-lhost", "ngpus"), ("memsz-lhost", "mem"), ("cputim-lhost", "cput")];
        for (key, value) in given.items().map(|(key, value)| (key, value.to_string())) {
            match of_host.iter().find(|(long, _)| *long == key) {
                Some((_, name)) => request.add(name, &value)?,
                None if key == "l" => split_list(&value).try_for_each(|item| {
                    // NQSV's second value is for a warning, which it sends only on a request that is refused here.
                    if item.starts_with(|c: char| c.is_ascii_digit()) {
                        request.job.tags.insert("warning-value".into(), item.into());
                        return Ok(());
                    }
                    let (name, value) = item.split_once('=').unwrap_or((item, ""));
                    request.add(&name.to_ascii_lowercase(), value)
                })?,
                None => {}
            }
        }
        ensure!(
            request.chunks <= 1 || !request.is_scattered,
            Unsupported("place=scatter with several chunks".into(), ONE_HOST)
        );
        let (cpus, job) = (request.job.cpus.unwrap_or(1), &mut request.job);
        job.memory_bytes = job
            .memory_bytes
            .or(request.memory_per_cpu.map(|each| each.saturating_mul(cpus.into())))
            .or(request.virtual_memory);

        Ok(request)
    }

    fn add(&mut self, name: &str, value: &str) -> Result<()> {
        let (count, bytes) = (|| read(name, value, number::<u32>), || read(name, value, size));
        let time =
            || read(name, value, |text| if text.eq_ignore_ascii_case("unlimited") { Some(0.0) } else { seconds(text) });
        // A job has no limits but those that it asks for.
        if value.eq_ignore_ascii_case("unlimited") && !["walltime", "elapstim_req"].contains(&name) {
            return Ok(());
        }
        let limit = match name {
            "cput" | "cputim_job" => Some((Limit::CpuTime, time()?.ceil() as u64)),
            "pcput" | "cputim_prc" => Some((Limit::ProcessCpuTime, time()?.ceil() as u64)),
            "file" | "filesz_prc" => Some((Limit::FileSize, bytes()?)),
            "coresz_prc" => Some((Limit::Core, bytes()?)),
            "datasz_prc" => Some((Limit::Data, bytes()?)),
            "stacksz_prc" => Some((Limit::Stack, bytes()?)),
            "filenum_prc" => Some((Limit::OpenFiles, count()?.into())),
            _ => None,
        };
        match name {
            _ if limit.is_some() => self.job.limits.extend(limit),
            "walltime" | "elapstim_req" => self.job.time_limit_seconds = Some(time()?),
            "ncpus" | "procs" | "cpunum_job" => self.job.cpus = Some(count()?),
            "ngpus" | "gpus" | "gpunum_job" => self.job.gpus = Some(count()?.into()),
            "mem" | "memsz_job" => self.job.memory_bytes = Some(bytes()?),
            "pmem" | "pvmem" | "memsz_prc" | "vmemsz_prc" => self.memory_per_cpu = Some(bytes()?),
            "vmem" | "vmemsz_job" => self.virtual_memory = Some(bytes()?),
            "host" | "vnode" | "feature" => self.job.classes.extend(value.split([':', '&']).map(String::from)),
            "nodes" => self.add_node(value)?,
            "select" => self.add_chunks(value)?,
            "place" => {
                self.is_scattered = value.contains("scatter");
                self.is_exclusive = value.contains("excl");
            }
            "qos" | "naccesspolicy" => _ = self.job.tags.insert(name.into(), value.into()),
            _ => self.job.requests.push((name.into(), value.into())),
        }
        Ok(())
    }

    /// Torque's `1:ppn=4:gpus=1:fast`, where a host's name may stand for the 1.
    fn add_node(&mut self, text: &str) -> Result<()> {
        let mut words = text.split(':').peekable();
        let count = words.next_if(|word| number::<u32>(word).is_some());
        ensure!(
            count.is_none_or(|count| count == "1") && !text.contains('+'),
            Unsupported(format!("nodes={text}"), ONE_HOST)
        );
        for word in words {
            match word.split_once('=') {
                Some(("ppn", count)) => self.add("ncpus", count)?,
                Some(("nodes" | "select", _)) => bail!("nodes cannot have \"{word}\""),
                Some((name, value)) => self.add(name, value)?,
                None if ["default", "shared", "exclusive_process", "exclusive_thread"].contains(&word) => {
                    self.job.tags.insert("gpu-mode".into(), word.into());
                }
                None => _ = self.job.classes.insert(word.into()),
            }
        }
        Ok(())
    }

    /// PBS Pro's `2:ncpus=4:mem=8gb+1:ncpus=1`. The chunks are added up, and share one host.
    fn add_chunks(&mut self, text: &str) -> Result<()> {
        let (mut cpus, mut memory, mut gpus) = (0u32, 0u64, 0u32);
        (self.chunks, self.ranks, self.threads) = (0, 0, None);
        for chunk in text.split('+') {
            let mut words = chunk.split(':').peekable();
            let times =
                words.next_if(|word| !word.contains('=')).map_or(Ok(1), |word| read("select", word, number::<u32>))?;
            let (mut own, mut ranks, mut threads) = (Self::default(), 1, None);
            for word in words {
                match word.split_once('=') {
                    Some(("mpiprocs", value)) => ranks = read("mpiprocs", value, number::<u32>)?,
                    Some(("ompthreads", value)) => threads = Some(read("ompthreads", value, number)?),
                    Some((name, value)) if !["select", "nodes"].contains(&name.to_ascii_lowercase().as_str()) => {
                        own.add(&name.to_ascii_lowercase(), value)?
                    }
                    _ => bail!("select cannot have \"{word}\""),
                }
            }
            let each = own.job.cpus.take().unwrap_or(1);
            cpus = cpus.saturating_add(each.saturating_mul(times));
            gpus = gpus.saturating_add((own.job.gpus.take().unwrap_or(0.0) as u32).saturating_mul(times));
            memory = memory.saturating_add(
                own.job
                    .memory_bytes
                    .take()
                    .or(own.memory_per_cpu.map(|bytes| bytes.saturating_mul(each.into())))
                    .or(own.virtual_memory)
                    .unwrap_or(0)
                    .saturating_mul(times.into()),
            );
            for (_, value) in &mut own.job.requests {
                *value = number::<u32>(value).map_or(value.clone(), |count| count.saturating_mul(times).to_string());
            }
            self.job = own.job.over(std::mem::take(&mut self.job));
            self.chunks = self.chunks.saturating_add(times);
            self.ranks = self.ranks.saturating_add(ranks.saturating_mul(times));
            self.threads.get_or_insert(threads.unwrap_or((each / ranks.max(1)).max(1)));
        }
        self.job.cpus = Some(cpus);
        self.job.memory_bytes = Some(memory).filter(|bytes| *bytes > 0).or(self.job.memory_bytes);
        self.job.gpus = Some(f64::from(gpus)).filter(|gpus| *gpus > 0.0).or(self.job.gpus);
        Ok(())
    }
}
