//! Installs hooks on the driver's entry points, and knows whether they are still in place.

use std::ffi::{CStr, CString};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, Ordering::*};

use super::image::{self, Image};
use super::stub::{self, Stub};
use crate::driver::loader::Library;
use crate::sync::Mutex;

/// An entry point to hook, if the driver has it.
pub struct Target {
    pub name: &'static CStr,
    pub hook: usize,
    /// Whether a call that went past the hook could make an answer wrong.
    pub essential: bool,
    /// Is given the address of the driver's slot, which the hook calls through.
    pub driver_slot: &'static AtomicUsize,
}

/// The code of a patched stub, as we left it.
struct Seal {
    entry: AtomicUsize,
    prologue: AtomicU64,
    field: AtomicUsize,
    displacement: AtomicU32,
}

static ACTIVE: AtomicBool = AtomicBool::new(false);
static SEALS: OnceLock<Vec<(&'static CStr, Seal)>> = OnceLock::new();
/// A copy of `cuMemFree_v2`'s seal, which every library that hooks memory patches.
/// Its entry is 0 while the interception is not active.
static CANARY: Seal = Seal::new(0, 0, 0, 0);
static WHY_INACTIVE: Mutex<String> = Mutex::new(String::new());

impl Seal {
    const fn new(entry: usize, prologue: u64, field: usize, displacement: u32) -> Seal {
        Seal {
            entry: AtomicUsize::new(entry),
            prologue: AtomicU64::new(prologue),
            field: AtomicUsize::new(field),
            displacement: AtomicU32::new(displacement),
        }
    }

    #[inline(always)]
    fn is_intact(&self) -> bool {
        let entry = self.entry.load(Acquire);
        let field = self.field.load(Relaxed);
        // SAFETY: both addresses are in a stub of a library that is never unloaded.
        entry != 0
            && unsafe {
                (entry as *const u64).read_unaligned() == self.prologue.load(Relaxed)
                    && (field as *const u32).read_unaligned() == self.displacement.load(Relaxed)
            }
    }
}

pub struct Plan<'a> {
    image: Image,
    stubs: Vec<(&'a Target, Stub)>,
}

/// Finds the stubs, and fails unless it knows all of the essential ones. Takes the loader's lock.
pub fn plan(driver: Library, targets: &[Target]) -> Result<Plan<'_>, String> {
    if !stub::IS_SUPPORTED {
        return Err("it is not supported on this CPU architecture".into());
    }
    let image = driver.symbol(c"cuInit").and_then(Image::containing);
    let image = image.ok_or("the driver has no cuInit")?;
    let mut stubs = Vec::new();
    for target in targets {
        let successor = next_version(target.name);
        let is_known = targets.iter().any(|known| known.name == &*successor);
        if target.essential && !is_known && driver.symbol(&successor).is_some() {
            return Err(format!(
                "this driver has {successor:?}, which gpumem does not know"
            ));
        }
        if let Some(entry) = driver.symbol(target.name) {
            match Stub::recognise(entry, image.code_at(entry, stub::WINDOW), &image.data) {
                Some(stub) => stubs.push((target, stub)),
                None if target.essential => {
                    return Err(format!(
                        "the code of {:?} is not what gpumem knows",
                        target.name
                    ));
                }
                None => {}
            }
        }
    }

    Ok(Plan { image, stubs })
}

/// Patches all of the stubs or none. Makes no CUDA call, and is safe while other threads make them.
pub fn install(Plan { image, stubs }: Plan) -> Result<(), String> {
    let out_of_reach = "there is no free memory near the driver's code";
    let slots = image.room_nearby(stubs.len() * 8).ok_or(out_of_reach)?;
    let mut seals = Vec::new();
    for (index, (target, stub)) in stubs.iter().enumerate() {
        let slot = slots + index * 8;
        let displacement = stub.displacement_to(slot).ok_or(out_of_reach)?;
        target.driver_slot.store(stub.slot, Release);
        // SAFETY: the slot is aligned, writable and ours, and the entry is readable code.
        let prologue = unsafe {
            (slot as *mut usize).write(target.hook);
            (stub.entry as *const u64).read_unaligned()
        };
        seals.push((
            target,
            Seal::new(stub.entry, prologue, stub.field, displacement),
        ));
    }

    let fields = || stubs.iter().map(|(_, stub)| stub.field);
    let span = fields().min().unwrap_or(0)..fields().max().unwrap_or(0) + 4;
    let write_all = || {
        for (_, seal) in &seals {
            // SAFETY: the field is a recognised stub's, and the span is writable now.
            unsafe {
                stub::write_displacement(seal.field.load(Relaxed), seal.displacement.load(Relaxed))
            };
        }
    };
    image::with_writable_code(span, write_all).map_err(|error| error.to_string())?;
    let essential = seals.into_iter().filter(|(target, _)| target.essential);
    SEALS.get_or_init(|| {
        essential
            .map(|(target, seal)| (target.name, seal))
            .collect()
    });
    Ok(())
}

/// `cuMemFree_v3` for `cuMemFree_v2`: a call by that name would go past us.
fn next_version(name: &CStr) -> CString {
    let name = name.to_string_lossy();
    let (name, stream_suffix) = name
        .strip_suffix("_ptsz")
        .map_or((&*name, ""), |rest| (rest, "_ptsz"));
    let versioned = name
        .rsplit_once("_v")
        .and_then(|(stem, number)| Some((stem, number.parse().ok()?)));
    let (stem, version): (&str, u32) = versioned.unwrap_or((name, 1));
    CString::new(format!("{stem}_v{}{stream_suffix}", version + 1)).unwrap_or_default()
}

/// From now on every call is followed, so the registry and the caches may rely on that.
pub fn activate() {
    let mut seals = SEALS.get().into_iter().flatten();
    if let Some((_, seal)) = seals.find(|(name, _)| *name == c"cuMemFree_v2") {
        CANARY.prologue.store(seal.prologue.load(Relaxed), Relaxed);
        CANARY.field.store(seal.field.load(Relaxed), Relaxed);
        CANARY
            .displacement
            .store(seal.displacement.load(Relaxed), Relaxed);
        ACTIVE.store(true, SeqCst);
        CANARY.entry.store(seal.entry.load(Relaxed), Release);
    }
}

/// For good: once a call may have been missed, nothing recorded can be trusted again.
pub fn give_up(level: log::Level, why: &str) {
    let mut recorded = WHY_INACTIVE.lock();
    ACTIVE.store(false, SeqCst);
    CANARY.entry.store(0, Release);
    if recorded.is_empty() {
        *recorded = format!("not intercepting the driver: {why}");
        log::log!(
            level,
            "{recorded}; checking each buffer with the driver instead, without caches"
        );
    }
}

pub fn why_inactive() -> String {
    WHY_INACTIVE.lock().clone()
}

#[inline(always)]
pub fn is_active() -> bool {
    ACTIVE.load(Acquire)
}

/// Active, and the entry point that a rival is sure to patch is untouched. A few loads.
#[inline(always)]
pub fn looks_intact() -> bool {
    CANARY.is_intact()
}

/// Active, and every entry point is untouched. Gives up if one is not.
pub fn verify() -> bool {
    let mut seals = SEALS.get().into_iter().flatten();
    if is_active()
        && let Some((name, _)) = seals.find(|(_, seal)| !seal.is_intact())
    {
        give_up(
            log::Level::Warn,
            &format!("it was displaced when something else patched {name:?}"),
        );
    }
    is_active()
}

/// Some of the entry points, for a path that cannot afford [`verify`].
pub struct Watch(Vec<&'static Seal>);

impl Watch {
    /// Make it while the interception is active.
    pub fn new(names: &[&CStr]) -> Watch {
        let seals = SEALS.get().into_iter().flatten();
        let named = seals.filter(|(name, _)| names.contains(name));
        Watch(named.map(|(_, seal)| seal).collect())
    }

    /// They are untouched. Gives up if one is not.
    #[inline]
    pub fn verify(&self) -> bool {
        self.0.iter().all(|seal| seal.is_intact()) || verify()
    }
}

#[cfg(test)]
mod tests {
    use super::next_version;

    #[test]
    fn versions_count_before_the_stream_suffix() {
        assert_eq!(&*next_version(c"cuMemMap"), c"cuMemMap_v2");
        assert_eq!(&*next_version(c"cuMemFree_v2"), c"cuMemFree_v3");
        assert_eq!(
            &*next_version(c"cuStreamBeginCapture_v2_ptsz"),
            c"cuStreamBeginCapture_v3_ptsz"
        );
    }
}
