//! The MPI libraries on the path, what `gpumem run` will do for each, and what Slurm or a missing MPS may spoil.

use std::collections::BTreeMap;
use std::env;
use std::io::Write;
use std::process::{Command, Stdio};

use gpumem_callers::{Caller, Family, Opens, version_in};

use super::check::{Check, Verdict};

pub const NAME: &str = "MPI";
/// The fix for a timeout in these checks, which wait only for other programs.
pub const FIND_THE_SLOW_TOOL: &str = "See which of mpichversion, ompi_info, ucx_info, fi_info and nvidia-cuda-mps-control is slow, or raise --timeout.";
const HANDLE_CACHE: &str = "CH4_IPC_GPU_HANDLE_CACHE";

/// Gives a program's standard output, or `None` if the program is missing or fails.
fn output_of(program: &str, arguments: &[&str]) -> Option<String> {
    let mut command = Command::new(program);
    let output = command.args(arguments).stdin(Stdio::null()).output().ok()?;
    (output.status.success()).then(|| String::from_utf8_lossy(&output.stdout).into_owned())
}

/// Gives the rest of the first line that has `label`.
fn value_after<'a>(text: &'a str, label: &str) -> Option<&'a str> {
    text.lines()
        .find_map(|line| Some(line.split_once(label)?.1.trim()))
}

/// Checks each MPI library whose tool is on the path, and then Slurm and MPS. `settings` are gpumem's.
pub fn checks(settings: &BTreeMap<String, String>) -> Vec<Check> {
    let mut checks: Vec<Check> = [mpich(), open_mpi(), ucx(), libfabric()]
        .into_iter()
        .flatten()
        .collect();
    let is_off = |name: &&str| settings.get(*name).is_some_and(|value| value == "off");
    if checks.is_empty() {
        let detail = "no mpichversion, ompi_info, ucx_info or fi_info is on the path";
        checks.push(Check::new(Verdict::Note, NAME, detail));
    } else if let Some(name) = ["GPUMEM_SHARE", "GPUMEM_INTERCEPT"]
        .into_iter()
        .find(is_off)
    {
        let detail = format!("{name} is off, so none of that applies, and MPI runs as stock");
        checks.push(Check::warning(NAME, detail, format!("Unset {name}.")));
    }
    checks.extend(slurm());
    checks.push(mps());
    checks
}

fn without_cuda(name: &str, version: &str) -> Check {
    let detail = format!("{version} was built without CUDA, so it cannot send device memory");
    Check::warning(name, detail, format!("Use a build of {name} with CUDA."))
}

/// Makes a check that quotes the library's row in the table of callers.
fn row(name: &str, version: &str, caller: &Caller) -> Check {
    let verdict = match caller.is_known_mpi() {
        true => Verdict::Ok,
        false => Verdict::Note,
    };
    Check::new(verdict, name, format!("{version}: {caller}"))
}

fn mpich() -> Option<Check> {
    let (name, text) = ("MPICH", output_of("mpichversion", &[])?);
    let version = value_after(&text, "Version:")?;
    // configure also finds CUDA by itself, so only an explicit "no" is certain.
    if text.contains("--without-cuda") || text.contains("--with-cuda=no") {
        return Some(without_cuda(name, version));
    }
    // A vendor's derivative of MPICH prints its own name, so the whole text chooses the row.
    let caller = Caller::of_mpi(&text);
    let Opens::ForOneMessage { cache_off } = caller.opens else {
        return Some(row(name, version, caller));
    };
    let off = cache_off.to_string_lossy();
    let variables = ["MPIR_CVAR", "MPIR_PARAM", "MPICH"].map(|it| format!("{it}_{HANDLE_CACHE}"));
    let set = (variables.iter()).find_map(|variable| Some((variable, env::var(variable).ok()?)));
    Some(match set.filter(|(_, value)| value.trim() != off) {
        Some((variable, _)) => Check::warning(
            name,
            format!(
                "{version} has its handle cache forced on: it can deliver old data, and VMM memory is refused"
            ),
            format!("Unset {variable}."),
        ),
        None => row(name, version, caller),
    })
}

fn open_mpi() -> Option<Check> {
    let (name, text) = (
        "Open MPI",
        output_of("ompi_info", &["--parsable", "--all"])?,
    );
    let version = value_after(&text, "ompi:version:full:")?;
    let is_false = |parameter| value_after(&text, &format!(":{parameter}:value:")) == Some("false");
    Some(if is_false("mpi_built_with_cuda_support") {
        without_cuda(name, version)
    } else if is_false("opal_cuda_support") {
        let detail = format!("{version} has CUDA support, but it is turned off");
        Check::warning(name, detail, "Set OMPI_MCA_opal_cuda_support=true.")
    } else {
        row(
            name,
            version,
            Caller::find(Family::OpenMpi, version_in(version)),
        )
    })
}

fn ucx() -> Option<Check> {
    let (name, text) = ("UCX", output_of("ucx_info", &["-v"])?);
    let version = value_after(&text, "Library version:").or_else(|| value_after(&text, "version="));
    let version = version?.split_whitespace().next()?;
    let caller = Caller::find(Family::Ucx, version_in(version));
    if text.contains("--without-cuda") {
        return Some(without_cuda(name, version));
    }
    if version_in(version)? < (1, 18) {
        return Some(Check::warning(
            name,
            format!("{version} takes VMM memory for the host's, with or without gpumem: {caller}"),
            "Use UCX 1.18 or later. Until then, set UCX_MEMTYPE_CACHE=n in a job that sends ncclMemAlloc or other VMM memory.",
        ));
    }
    Some(row(name, version, caller))
}

fn libfabric() -> Option<Check> {
    let text = output_of("fi_info", &["--version"])?;
    let version = value_after(&text, "libfabric:")?;
    let caller = Caller::find(Family::Libfabric, version_in(version));
    Some(row("libfabric", version, caller))
}

/// Gives the first of Slurm's variables that binds GPUs to single tasks, if any does.
fn slurm_binding() -> Option<&'static str> {
    // The last two variables also bind resources other than GPUs.
    let variables = [
        ("SLURM_GPUS_PER_TASK", ""),
        ("SLURM_GPU_BIND", ""),
        ("SLURM_TRES_PER_TASK", "gpu"),
        ("SLURM_TRES_BIND", "gpu"),
    ];
    for (name, resource) in variables {
        let value = env::var(name).unwrap_or_default();
        if !value.is_empty() && !value.contains("none") && value.contains(resource) {
            return Some(name);
        }
    }
    None
}

/// Warns if Slurm may hide each rank's GPU from the other ranks.
fn slurm() -> Option<Check> {
    let cause = slurm_binding()?;
    let has = |name, word| env::var(name).is_ok_and(|value| value.contains(word));
    // `--gpus-per-task` implies a binding, but an explicit binding of "none" turns that off.
    let is_unbound = has("SLURM_GPU_BIND", "none") || has("SLURM_TRES_BIND", "gpu:none");
    if is_unbound || has("SLURM_GRES_FLAGS", "allow-task-sharing") {
        return None;
    }
    Some(Check::warning(
        "Slurm",
        format!(
            "{cause} is set: Slurm may hide each rank's GPU from the others, which breaks IPC with or without gpumem"
        ),
        "Add --gres-flags=allow-task-sharing, or ask for GPUs by node with --gpus-per-node.",
    ))
}

/// Whether an MPS daemon answers; `None` if its control program cannot be run. That program fails
/// unless it reaches the daemon that this environment names.
fn is_mps_running() -> Option<bool> {
    let mut command = Command::new("nvidia-cuda-mps-control");
    command
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    let mut control = command.spawn().ok()?;
    if let Some(mut input) = control.stdin.take() {
        let _ = input.write_all(b"get_server_list\n");
    }
    Some(control.wait().ok()?.success())
}

fn mps() -> Check {
    let detail = match is_mps_running() {
        Some(true) => return Check::ok("MPS", "a daemon is running"),
        Some(false) => "no daemon is running",
        None => "nvidia-cuda-mps-control is not on the path, so there may be no daemon",
    };
    let detail = format!(
        "{detail}; without one, ranks that share a GPU take turns on it, which slows each message"
    );
    Check::new(Verdict::Note, "MPS", detail).fix(
        "Where ranks share a GPU, run `nvidia-cuda-mps-control -d` on each node before the job.",
    )
}
