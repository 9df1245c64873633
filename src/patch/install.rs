//! Installs hooks on the driver's entry points: recognise, prove, patch, and prove again.

use std::ffi::{CStr, CString};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::*};

use super::arch::Native;
use super::code::{self, Edit};
use super::image::Image;
use super::probe::{self, Probe};
use super::seal::{self, Hooked};
use super::stub::{self, InstructionSet, Stub};
use super::trust::{Loss, Trust};
use crate::base::symbols::Library;

/// An entry point to hook, if the driver has it.
pub struct Target {
    pub name: &'static CStr,
    pub handler: usize,
    /// The trust that is lost if a call could go past the handler.
    pub protects: Trust,
    /// Installing stores here the address of the driver's slot, through which the hook calls on.
    pub driver_slot: &'static AtomicUsize,
}

/// A target's stub in this driver.
struct Site<'a> {
    target: &'a Target,
    entry: usize,
    stub: Stub,
    /// The field, as the driver had it.
    original: u32,
    /// The index of the first of the site's two traps.
    trap: usize,
    /// The [`seal::summary`] of the patched code, from before its probe.
    summary: u64,
}

impl Site<'_> {
    /// A probe of the slot that is `shift` bytes from the driver's.
    fn probe(&self, shift: isize) -> Probe {
        let slot = self.stub.slot.wrapping_add_signed(shift);
        Probe {
            name: self.target.name,
            entry: self.entry,
            // SAFETY: the driver's slot and ours are aligned, and stay writable for good.
            slot: unsafe { AtomicUsize::from_ptr(slot as *mut usize) },
            trap: self.trap + usize::from(shift != 0),
        }
    }

    fn edit(&self, value: u32) -> Edit {
        Edit {
            field: self.stub.field,
            value,
        }
    }
}

/// What became of the targets, which is kept until the log is set up.
#[derive(Default)]
struct Report {
    /// How many of the targets the driver has.
    offered: usize,
    hooked: usize,
    losses: Vec<Loss>,
}

impl Report {
    fn lose(&mut self, target: &Target, why: String) {
        let what = target.protects;
        self.losses.push(Loss { what, why });
    }

    /// Fails if the losses include [`Trust::MEMORY`], without which no hook is of use.
    fn check(&self) -> Result<(), String> {
        match Loss::sum(self.losses.iter().cloned()) {
            Some(loss) if loss.what.contains(Trust::MEMORY) => Err(loss.why),
            _ => Ok(()),
        }
    }
}

static REPORT: OnceLock<Report> = OnceLock::new();

pub struct Plan<'a>(Vec<Site<'a>>, Report);

/// Finds the targets' stubs, and changes nothing. The call takes the dynamic loader's lock.
pub fn plan(driver: Library, targets: &[Target]) -> Result<Plan<'_>, String> {
    let image = driver.symbol(c"cuInit").and_then(Image::containing);
    let image = image.ok_or("the driver has no cuInit")?;
    if targets.len() * 2 > probe::TRAP_COUNT {
        return Err("gpumem was built with too few traps for its targets".into());
    }
    let (mut sites, mut report) = (Vec::new(), Report::default());
    for target in targets {
        let name = target.name;
        if target.protects != Trust::NONE
            && let successor = next_version(name)
            && !targets.iter().any(|known| known.name == &*successor)
            && driver.symbol(&successor).is_some()
        {
            let why = format!("this driver has {successor:?}, which gpumem does not know");
            report.lose(target, why);
        }
        let Some(entry) = driver.symbol(name) else {
            continue;
        };
        report.offered += 1;
        let code = image.code_at(entry, stub::WINDOW);
        let Some(stub) = Native::recognise(entry, code, &image.data) else {
            let why = format!("the code of {name:?} is not what gpumem knows");
            report.lose(target, why + &blame(entry));
            continue;
        };
        sites.push(Site {
            target,
            entry,
            stub,
            // SAFETY: the field was decoded from readable code.
            original: unsafe { (stub.field as *const u32).read_unaligned() },
            trap: sites.len() * 2,
            summary: 0,
        });
    }
    Ok(Plan(sites, report))
}

fn blame(entry: usize) -> String {
    seal::rival_at(entry).map_or_else(String::new, |rival| format!(": {rival} has patched it"))
}

/// Reports the losses of [`install`], and grants the other trust. Every call must be followed from now on.
pub fn activate() {
    let Some(report) = REPORT.get() else {
        return;
    };
    let (hooked, offered, losses) = (report.hooked, report.offered, &report.losses);
    log::debug!("hooked {hooked} of the {offered} targets that this driver has");
    losses.iter().for_each(|loss| log::debug!("{}", loss.why));
    Loss::sum(losses.iter().cloned()).inspect(Loss::report);
    seal::activate();
}

/// Patches each stub that its probes prove, or none if [`Trust::MEMORY`] cannot be had. No call
/// reaches the driver unless another library diverts it, and other threads may be making theirs.
pub fn install(Plan(mut sites, mut report): Plan) -> Result<(), String> {
    report.check()?;
    remove_unproved(&mut sites, 0, &mut report);
    report.check()?;

    let shift = fill_own_slots(&sites)?;
    let redirect = |site: &Site| Some(site.edit(Native::shifted(site.original, shift)?));
    let edits: Option<Vec<_>> = sites.iter().map(redirect).collect();
    // SAFETY: the probes proved the stubs, and each new slot holds its target's hook.
    if let Err(error) = unsafe { code::apply(&mut edits.ok_or(OUT_OF_REACH)?) } {
        restore(&sites);
        return Err(error.to_string());
    }

    for site in &mut sites {
        site.summary = seal::summary(site.entry, site.stub.field);
    }
    restore(&remove_unproved(&mut sites, shift, &mut report));
    report.check().inspect_err(|_| restore(&sites))?;
    report.hooked = sites.len();
    sites.retain(|site| site.target.protects != Trust::NONE);
    let seal = |site: &Site| {
        let (field, protects) = (site.stub.field, site.target.protects);
        Hooked::new(site.probe(shift), field, site.summary, protects)
    };
    seal::keep(sites.iter().map(seal).collect());
    REPORT.get_or_init(|| report);
    Ok(())
}

const OUT_OF_REACH: &str = "there is no free memory near the driver's code";

/// Puts each hook in a slot of ours, and gives the distance of those from the driver's.
fn fill_own_slots(sites: &[Site]) -> Result<isize, String> {
    let slots = || sites.iter().map(|site| site.stub.slot);
    let span = slots().min().unwrap_or(0)..slots().max().unwrap_or(0) + 8;
    let shift = Image::mirror(span).ok_or(OUT_OF_REACH)?;
    for site in sites {
        site.target.driver_slot.store(site.stub.slot, Release);
        if site.probe(shift).slot.swap(site.target.handler, Release) != 0 {
            return Err(format!(
                "{:?} shares its slot with another entry point",
                site.target.name
            ));
        }
    }
    Ok(shift)
}

/// Takes out the sites whose calls do not go through the slot at `shift` from the driver's.
fn remove_unproved<'a>(
    sites: &mut Vec<Site<'a>>,
    shift: isize,
    report: &mut Report,
) -> Vec<Site<'a>> {
    let probes = sites.iter().map(|site| site.probe(shift)).collect();
    let arrived = match sites.iter().all(|site| site.stub.is_straight) {
        true => probe::run_here(probes),
        false => probe::run_apart(probes),
    };
    let mut arrived = arrived.into_iter();
    let unproved: Vec<_> = sites
        .extract_if(.., |_| arrived.next() != Some(true))
        .collect();
    for site in &unproved {
        let why = format!("its self-test of {:?} went astray", site.target.name);
        report.lose(site.target, why + &blame(site.entry));
    }
    unproved
}

/// Undoes the patches of `sites`. If that fails the hooks stay, and pass each call on.
fn restore(sites: &[Site]) {
    let mut edits: Vec<_> = sites.iter().map(|site| site.edit(site.original)).collect();
    // SAFETY: these are the driver's own values.
    let _ = unsafe { code::apply(&mut edits) };
}

/// Gives `cuMemFree_v3` for `cuMemFree_v2`. A call by that newer name would go past the hook.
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
