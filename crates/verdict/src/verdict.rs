//! The figures of one or more processes, and the sentences that they lead to.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use gpumem_trace_format::Source;
use serde::{Deserialize, Serialize};

use crate::figures::{bytes, duration, percent};

/// A saving of less than one part in this many of the run is lost in its noise.
const NOISE: u64 = 50;
/// An H100 takes about 80 ms for the page faults of 1 GiB of new managed memory.
const FAULTED_BYTES_IN_A_NANOSECOND: u64 = 13;
const LISTED_ALLOCATORS: usize = 4;

/// The number of one allocator's calls, and their time.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Calls {
    pub calls: u64,
    /// The time inside the calls, without their waits for kernels.
    pub time_ns: u64,
}

/// The buffers of one allocator whose messages an MPI copied through the host.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Staged {
    pub buffers: u64,
    pub bytes: u64,
}

impl Calls {
    pub(crate) fn add(&mut self, other: &Calls) {
        self.calls = self.calls.saturating_add(other.calls);
        self.time_ns = self.time_ns.saturating_add(other.time_ns);
    }
}

impl Staged {
    pub(crate) fn add(&mut self, other: &Staged) {
        self.buffers = self.buffers.saturating_add(other.buffers);
        self.bytes = self.bytes.saturating_add(other.bytes);
    }
}

/// The figures of one or more processes. Times and counts are sums over the processes, and the two
/// `extra` sizes are the highest of any one. The fields' names are part of the JSON that users read.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Verdict {
    pub processes: u64,
    pub run_ns: u64,
    /// Whether gpumem missed some of the calls, which makes the figures too low.
    pub incomplete: bool,
    /// The requests that failed for want of memory.
    pub out_of_memory: u64,
    /// Whether any of the processes ran under `--cache`.
    pub cache: bool,
    /// The calls of each allocator, by [`Source::name`].
    pub allocators: BTreeMap<String, Calls>,
    /// The buffers whose messages an MPI copied through the host, by allocator.
    pub staged: BTreeMap<String, Staged>,
    /// What `--cache` would save in the processes that ran without it.
    pub would_save_ns: u64,
    /// A low estimate of what gpumem's caches saved, or `None` if there is nothing to compare with.
    pub saved_ns: Option<i64>,
    /// The sum of the managed allocations that `--cache` would serve.
    pub reusable_managed_bytes: u64,
    /// What `--cache` adds, or would add, to the peak of device and managed memory.
    pub extra_device_bytes: u64,
    /// What `--cache` adds, or would add, to the peak of pinned memory.
    pub extra_pinned_bytes: u64,
}

impl Verdict {
    /// Combines the figures of two groups of processes. The result's `saved_ns` is unknown only if both
    /// are.
    pub fn merge(mut self, other: Verdict) -> Verdict {
        for (name, calls) in other.allocators {
            self.allocators.entry(name).or_default().add(&calls);
        }
        for (name, staged) in other.staged {
            self.staged.entry(name).or_default().add(&staged);
        }
        Verdict {
            processes: self.processes.saturating_add(other.processes),
            run_ns: self.run_ns.saturating_add(other.run_ns),
            incomplete: self.incomplete || other.incomplete,
            out_of_memory: self.out_of_memory.saturating_add(other.out_of_memory),
            cache: self.cache || other.cache,
            would_save_ns: self.would_save_ns.saturating_add(other.would_save_ns),
            saved_ns: self
                .saved_ns
                .into_iter()
                .chain(other.saved_ns)
                .reduce(i64::saturating_add),
            reusable_managed_bytes: self
                .reusable_managed_bytes
                .saturating_add(other.reusable_managed_bytes),
            extra_device_bytes: self.extra_device_bytes.max(other.extra_device_bytes),
            extra_pinned_bytes: self.extra_pinned_bytes.max(other.extra_pinned_bytes),
            ..self
        }
    }

    /// Gives the conclusion, then the figures behind it, and last what to do next, which begins with
    /// the caller's own `advice`.
    pub fn sentences(&self, mut advice: Vec<&'static str>) -> Vec<String> {
        let (conclusion, on_cache) = self.conclusion();
        advice.extend(on_cache);
        advice.extend(self.advice_on_staging());
        if advice.is_empty() {
            advice.push("nothing to change");
        }
        let mut sentences = vec![conclusion, self.shares()];
        sentences.extend(self.staging());
        sentences.push(format!("Next: {}.", advice.join("; ")));
        sentences
    }

    /// Gives the first sentence, and any advice that follows from it.
    fn conclusion(&self) -> (String, Option<&'static str>) {
        if self.incomplete {
            let text =
                "gpumem missed some of this job's calls, so it cannot tell whether it would help.";
            return (text.into(), Some("run `gpumem doctor` where the job runs"));
        }
        if self.cache {
            self.with_cache()
        } else {
            self.without_cache()
        }
    }

    /// Whether a time is a large enough part of the run to be noticed.
    fn matters(&self, nanoseconds: u64) -> bool {
        nanoseconds > self.run_ns / NOISE
    }

    /// Formats a time as a share of the run. It stops at 100%, since several threads can together spend
    /// more time in calls than the run lasts.
    fn share(&self, nanoseconds: u64) -> String {
        percent(nanoseconds.min(self.run_ns), self.run_ns.max(1))
    }

    /// Begins a sentence on what the caches saved. The caller ends it.
    fn describe_saved(&self, saved: u64) -> String {
        let time = self.for_each_process(saved);
        let share = percent(saved, self.run_ns.saturating_add(saved).max(1));
        format!("gpumem's caches saved about {time}, which is {share} of a run without them")
    }

    /// Formats a sum of times as the mean of one process.
    fn for_each_process(&self, nanoseconds: u64) -> String {
        duration(nanoseconds / self.processes.max(1))
    }

    fn has_staged(&self, source: Source) -> bool {
        self.staged.contains_key(source.name())
    }

    fn cost_of_cache(&self) -> String {
        match (self.extra_device_bytes, self.extra_pinned_bytes) {
            (0, 0) => "with no higher peak of memory".into(),
            (device, 0) => format!("for {} more device memory", bytes(device)),
            (0, pinned) => format!("for {} more pinned memory", bytes(pinned)),
            (device, pinned) => format!(
                "for {} more device and {} more pinned memory",
                bytes(device),
                bytes(pinned)
            ),
        }
    }

    fn with_cache(&self) -> (String, Option<&'static str>) {
        let cost = self.cost_of_cache();
        let Some(saved) = self.saved_ns.map(|saved| saved.max(0) as u64) else {
            let text = format!(
                "--cache served this job {cost}, and left too few driver calls to tell what it saved."
            );
            return (text, Some("run once without --cache to measure its saving"));
        };
        let advice = match self.matters(saved) {
            true => "keep --cache",
            false => "run once without --cache to see whether it helps",
        };
        (
            format!("{}, {cost}.", self.describe_saved(saved)),
            Some(advice),
        )
    }

    fn without_cache(&self) -> (String, Option<&'static str>) {
        const ADD_CACHE: Option<&str> = Some("add --cache to `gpumem run`");
        let saving = format!(
            "--cache would save about {}, which is {} of the run, {}",
            self.for_each_process(self.would_save_ns),
            self.share(self.would_save_ns),
            self.cost_of_cache()
        );
        if self.matters(self.reusable_managed_bytes / FAULTED_BYTES_IN_A_NANOSECOND) {
            let text = format!("{saving}, and the page faults of new managed memory too.");
            return (text, ADD_CACHE);
        }
        if self.has_staged(Source::Pool) {
            let text = format!("{saving}, and let the MPI send cudaMallocAsync memory directly.");
            return (text, ADD_CACHE);
        }
        if self.matters(self.would_save_ns) {
            return (format!("{saving}."), ADD_CACHE);
        }
        let saved = self.saved_ns.unwrap_or(0).max(0) as u64;
        if self.matters(saved) {
            let text = format!("{}; --cache would add little.", self.describe_saved(saved));
            return (text, None);
        }
        if self.allocators.contains_key(Source::Ipc.name()) {
            // gpumem may have made the sharing possible, which the calls do not show.
            return ("--cache will not help this job.".into(), None);
        }
        ("gpumem will not help this job.".into(), None)
    }

    /// Says what share of the run went to allocation, and to the largest allocators.
    fn shares(&self) -> String {
        let run = self.for_each_process(self.run_ns);
        if self.allocators.is_empty() {
            return format!("The run took {run}, and made no allocation.");
        }
        let mut allocators = Vec::from_iter(&self.allocators);
        allocators.sort_by_key(|(_, calls)| Reverse(calls.time_ns));
        let total = allocators
            .iter()
            .map(|(_, it)| it.time_ns)
            .fold(0, u64::saturating_add);
        let largest = allocators.iter().take(LISTED_ALLOCATORS);
        let each = largest.map(|(name, calls)| format!("{name} {}", self.share(calls.time_ns)));
        format!(
            "Allocation took {} of {run}, without its waits for kernels: {}.",
            self.share(total),
            Vec::from_iter(each).join(", ")
        )
    }

    fn staging(&self) -> Option<String> {
        if self.staged.is_empty() {
            return None;
        }
        let each = self.staged.iter().map(|(name, staged)| {
            format!("{} from {name} ({})", staged.buffers, bytes(staged.bytes))
        });
        let each = Vec::from_iter(each).join(", ");
        Some(format!(
            "The MPI had to stage these buffers through the host: {each}."
        ))
    }

    fn advice_on_staging(&self) -> impl Iterator<Item = &'static str> {
        let advice = [
            (
                Source::Managed,
                "send from cudaMalloc memory instead of managed memory",
            ),
            (
                Source::Vmm,
                "take the buffers that you send from ncclMemAlloc instead of cuMemMap",
            ),
            (
                Source::Nccl,
                "run every rank of the node under gpumem, with all of the job's GPUs visible",
            ),
        ];
        advice
            .into_iter()
            .filter(|(source, _)| self.has_staged(*source))
            .map(|(_, text)| text)
    }
}
