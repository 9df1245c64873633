//! Checks whether calls still reach the hooks.
//!
//! Another library may overwrite a stub's first bytes and still call on through the rest, as UCX does. So
//! changed code only prompts a probe, which *judges* it, and is the expected code from then on.

use std::ffi::CStr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::*};

use super::arch::Native;
use super::image::Image;
use super::probe::{self, Probe};
use super::stub::InstructionSet;
use super::trust::{self, Loss, Trust};
use crate::base::sync::{Mutex, Rank};

/// A summary of a stub's code, as it was when it was last judged.
struct Seal {
    entry: AtomicUsize,
    field: AtomicUsize,
    expected: AtomicU64,
}

impl Seal {
    const fn new(entry: usize, field: usize, expected: u64) -> Seal {
        Seal {
            entry: AtomicUsize::new(entry),
            field: AtomicUsize::new(field),
            expected: AtomicU64::new(expected),
        }
    }

    /// Summarises the stub's code as it is now. The seal must have been given its addresses.
    #[inline(always)]
    fn actual(&self) -> u64 {
        summary(self.entry.load(Relaxed), self.field.load(Relaxed))
    }

    #[inline(always)]
    fn is_intact(&self) -> bool {
        self.expected.load(Acquire) == self.actual()
    }
}

/// Gives a word that changes with any jump written over the entry, and with any change of the field.
#[inline(always)]
pub fn summary(entry: usize, field: usize) -> u64 {
    let entry = entry as *const u64;
    // SAFETY: both addresses are in a stub of a library that is never unloaded.
    unsafe {
        let mut head = entry.read_unaligned();
        if cfg!(target_arch = "aarch64") {
            // A far jump has its target behind its two instructions.
            head ^= entry.add(1).read_unaligned();
        }
        head ^ u64::from((field as *const u32).read_unaligned()) << 32
    }
}

/// A patched entry point on which some trust rests.
pub struct Hooked {
    seal: Seal,
    /// The probe of gpumem's own slot for this entry point.
    probe: Probe,
    protects: Trust,
}

impl Hooked {
    /// Seals an entry point. `proved` is the code's [`summary`] from before the probe arrived.
    pub fn new(probe: Probe, field: usize, proved: u64, protects: Trust) -> Hooked {
        Hooked {
            seal: Seal::new(probe.entry, field, proved),
            probe,
            protects,
        }
    }

    fn loss_unless(&self, has_arrived: bool) -> Option<Loss> {
        let rival = rival_at(self.probe.entry).unwrap_or_else(|| "something else".into());
        let name = self.probe.name;
        if has_arrived {
            log::debug!("{rival} patched {name:?}, and calls still arrive");
            return None;
        }
        Some(Loss {
            what: self.protects,
            why: format!("it was displaced when {rival} patched {name:?}"),
        })
    }
}

static HOOKED: OnceLock<Vec<Hooked>> = OnceLock::new();
/// The number of entry points before those for [`Trust::WORK`], which are many and which few callers check.
static BEFORE_WORK: AtomicUsize = AtomicUsize::new(0);
/// Every library that hooks memory patches this entry point.
const CANARY_NAME: &CStr = c"cuMemFree_v2";
/// A copy of that entry point's seal, which has its addresses whenever anything is trusted.
static CANARY: Seal = Seal::new(0, 0, 0);

fn hooked() -> &'static [Hooked] {
    HOOKED.get().map_or(&[], Vec::as_slice)
}

fn canary() -> Option<&'static Seal> {
    let found = hooked().iter().find(|it| it.probe.name == CANARY_NAME);
    found.map(|it| &it.seal)
}

/// Stores the entry points that [`trusts`] and [`verify`] will check.
pub fn keep(mut all: Vec<Hooked>) {
    all.sort_by_key(|it| it.protects == Trust::WORK);
    BEFORE_WORK.store(
        all.partition_point(|it| it.protects != Trust::WORK),
        Relaxed,
    );
    HOOKED.get_or_init(|| all);
}

/// Trusts all that has not been lost.
pub fn activate() {
    if let Some(seal) = canary() {
        CANARY.entry.store(seal.entry.load(Relaxed), Relaxed);
        CANARY.field.store(seal.field.load(Relaxed), Relaxed);
        CANARY.expected.store(seal.expected.load(Relaxed), Relaxed);
        trust::grant();
    }
}

/// Whether `wanted` holds, by the last judgement and in a few loads. Only `cuMemFree`, which a rival is sure
/// to patch, is checked for a change and judged first. A "no" is for good once start-up is over.
#[inline(always)]
pub fn trusts(wanted: Trust) -> bool {
    let wanted = wanted | Trust::MEMORY;
    trust::current().contains(wanted) && (CANARY.is_intact() || judge(wanted))
}

/// As [`trusts`], but looks at every entry point that could matter.
pub fn verify(wanted: Trust) -> bool {
    let count = match wanted.contains(Trust::WORK) {
        true => usize::MAX,
        false => BEFORE_WORK.load(Relaxed),
    };
    match hooked().iter().take(count).all(|it| it.seal.is_intact()) {
        true => trust::current().contains(wanted),
        false => judge(wanted),
    }
}

/// Names an entry point for `what` that has changed since it was last judged. Makes no CUDA call.
pub fn unjudged(what: Trust) -> Option<&'static CStr> {
    let mut changed = hooked().iter().filter(|it| !it.seal.is_intact());
    Some(changed.find(|it| it.protects.contains(what))?.probe.name)
}

#[cold]
#[inline(never)]
fn judge(wanted: Trust) -> bool {
    static JUDGING: Mutex<()> = Mutex::new(Rank::Probe, ());
    if !trust::current().contains(Trust::MEMORY) {
        return false;
    }
    let _judging = JUDGING.lock();
    // Code that changes again during the probe will differ from what is read here.
    let changed = hooked().iter().filter(|it| !it.seal.is_intact());
    let changed: Vec<_> = changed.map(|it| (it, it.seal.actual())).collect();
    if !changed.is_empty() && trust::current().contains(Trust::MEMORY) {
        let arrived = probe::run_apart(changed.iter().map(|(it, _)| it.probe).collect());
        let verdicts = changed.iter().zip(arrived);
        let losses = verdicts.filter_map(|((it, _), has_arrived)| it.loss_unless(has_arrived));
        // The loss comes first, so that whoever finds a seal intact has heard of it.
        Loss::sum(losses).inspect(Loss::report);
        for (it, actual) in changed {
            it.seal.expected.store(actual, Release);
        }
    }
    if let Some(seal) = canary() {
        CANARY.expected.store(seal.expected.load(Relaxed), Release);
    }
    trust::current().contains(wanted)
}

/// Whose code an entry point jumps to, if its start has been overwritten.
pub fn rival_at(entry: usize) -> Option<String> {
    let code = Image::containing(entry)?.code_at(entry, 32);
    Native::jump_target(entry, code).map(Image::owner_of)
}

/// Some of the entry points, for a path that cannot afford [`verify`].
pub struct Watch(Vec<&'static Seal>);

impl Watch {
    /// Watches the named entry points. Call this only while the interception is active.
    pub fn new(names: &[&CStr]) -> Watch {
        let named = hooked().iter().filter(|it| names.contains(&it.probe.name));
        Watch(named.map(|it| &it.seal).collect())
    }

    /// As [`verify`], unless these entry points are all untouched.
    #[inline]
    pub fn verify(&self, wanted: Trust) -> bool {
        match self.0.iter().all(|seal| seal.is_intact()) {
            true => trust::current().contains(wanted),
            false => judge(wanted),
        }
    }
}
