//! Whether there is a driver, and whether it starts.

use std::env;
use std::path::Path;

use super::check::Check;
use super::native::{Code, Driver};
use crate::sys;

const NAME: &str = "driver";
const OLDEST_VERSION: i32 = 12000;
const SYSTEM_NOT_READY: i32 = 802;
const SYSTEM_DRIVER_MISMATCH: i32 = 803;
const COMPAT_NOT_SUPPORTED: i32 = 804;
const TRY_SIMULATOR: &str = "With no GPU, try `gpumem doctor --sim` and `gpumem run --sim`.";
/// The fix for a failure of the driver or the device that has no more specific one.
pub const LOOK_AT_THE_GPU: &str =
    "See whether `nvidia-smi` shows the GPU idle and healthy, and look for NVRM or Xid in `dmesg`.";

/// Loads `libcuda.so.1`, or gives a failed check that says where to get it.
pub fn load() -> Result<Driver, Check> {
    Driver::load().map_err(|error| {
        let fix = if Path::new("/proc/driver/nvidia/version").exists() {
            "The kernel module is loaded, but its libraries are not in reach. Start a container with \
             `--gpus all` (Docker) or `--nv` (Apptainer); on a host, add libcuda.so.1's folder to LD_LIBRARY_PATH."
                .into()
        } else {
            format!("On a cluster, run this on a GPU node; elsewhere install NVIDIA's driver. {TRY_SIMULATOR}")
        };
        Check::failed(NAME, error, fix)
    })
}

/// Initialises CUDA and checks its version. An `Err` is a failure after which the driver must not be
/// used.
pub fn start(driver: Driver, simulated: bool) -> Result<Check, Check> {
    let broken = |error: anyhow::Error| {
        Check::failed(
            NAME,
            error,
            "Install NVIDIA's driver again: this libcuda.so.1 is not whole.",
        )
    };
    let code = driver.cuInit(0).map_err(broken)?;
    if code != Code(0) {
        let why = format!("cuInit failed with {}", driver.describe(code));
        return Err(Check::failed(NAME, why, fix_for_start(code)));
    }
    let version = driver
        .get(|version| driver.cuDriverGetVersion(version))
        .map_err(broken)?;
    let kind = if simulated {
        "gpumem's simulator, as "
    } else {
        ""
    };
    let detail = format!("{kind}CUDA {}.{}", version / 1000, version % 1000 / 10);
    if version < OLDEST_VERSION {
        return Err(Check::failed(
            NAME,
            detail,
            "Install a driver for CUDA 12.0 or later (release 525 and up).",
        ));
    }
    if version < 12050 || !driver.has("cuCtxRecordEvent") {
        let detail = format!(
            "{detail}, which has no cuCtxRecordEvent, so freed ncclMemAlloc blocks are not cached"
        );
        return Ok(Check::warning(
            NAME,
            detail,
            "Install a driver for CUDA 12.5 or later.",
        ));
    }
    Ok(Check::ok(NAME, detail))
}

fn fix_for_start(Code(code): Code) -> String {
    match code {
        sys::CUDA_ERROR_NO_DEVICE => match env::var_os("CUDA_VISIBLE_DEVICES") {
            Some(list) => format!("CUDA_VISIBLE_DEVICES={list:?} leaves no device visible. Unset it, or name devices from `nvidia-smi -L`."),
            None => format!("Ask the scheduler or the container for a GPU (`srun --gpus=1`, `docker run --gpus all`). {TRY_SIMULATOR}"),
        },
        sys::CUDA_ERROR_STUB_LIBRARY => "This is the toolkit's stub for linking. Take its `stubs` folder out of LD_LIBRARY_PATH.".into(),
        sys::CUDA_ERROR_OUT_OF_MEMORY => "CUDA reserves many addresses as it starts. Run `ulimit -v unlimited`.".into(),
        SYSTEM_NOT_READY => "A machine with NVSwitch needs the nvidia-fabricmanager service, of the driver's version. Start it.".into(),
        SYSTEM_DRIVER_MISMATCH | COMPAT_NOT_SUPPORTED => "libcuda.so.1 does not match the kernel module. Take any `compat` folder out of \
             LD_LIBRARY_PATH, or restart the machine if the driver was upgraded.".into(),
        _ => LOOK_AT_THE_GPU.into(),
    }
}
