"""The libraries that can move a job's messages, and how a rank is made to load each."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from launch import Mpich, OpenMpi
from ways import CUDA_FIRST, OVER_SMCUDA, OVER_UCX

OVER_LIBFABRIC = {
    "OMPI_MCA_pml": "cm",
    "OMPI_MCA_mtl": "ofi",
    "OMPI_MCA_btl": "self",
    "OMPI_MCA_osc": "^ucx",
    "OMPI_MCA_opal_common_ofi_provider_include": "shm",
    "FI_PROVIDER": "shm",
    # Open MPI 5 crashes when it finds a stale registration beside one that is in use.
    "OMPI_MCA_mpi_leave_pinned": "0",
}


@dataclass
class Transport:
    family: str
    """`smcuda`, `libfabric`, `ucx` or `mpich`."""
    name: str
    mpi: Mpich | OpenMpi
    env: dict[str, str]
    prefix: list[str] = field(default_factory=list)
    """It goes before a rank's command."""
    libraries: list[Path] = field(default_factory=list)
    """Each rank must have loaded these files."""
    ucx_version: str = ""


def preloading(libraries: list[Path]) -> list[str]:
    """Open MPI's libraries have a run path, which only a preloaded library comes before."""
    return ["env", f"LD_PRELOAD={':'.join(map(str, libraries))}"]


def packaged_ucx(mpi: OpenMpi) -> Transport:
    header = (mpi.folder / "stock/include/ucp/api/ucp_version.h").read_text()
    version = ".".join(re.findall(r"#define UCP_API_(?:MAJOR|MINOR) +(\d+)", header))
    libraries = [mpi.folder / "stock/lib/ucx/libuct_cuda.so.0"]
    return Transport("ucx", "ucx-conda", mpi, OVER_UCX | CUDA_FIRST, [], libraries, version)


def wheel_ucx(mpi: OpenMpi, folder: Path) -> Transport:
    core = [folder / f"libuc{letter}.so.0" for letter in "mstp"]
    # It warns that it is not the version that Open MPI was built with.
    env = OVER_UCX | CUDA_FIRST | {"UCX_MODULE_DIR": str(folder / "ucx"), "UCX_LOG_LEVEL": "error"}
    if folder.name.startswith("1.17."):
        # Its cache of memory types takes VMM memory for the host's.
        env |= {"UCX_MEMTYPE_CACHE": "n"}
    libraries = [*core, folder / "ucx/libuct_cuda.so.0"]
    name = f"ucx-{folder.name.rpartition('.')[0]}"
    return Transport("ucx", name, mpi, env, preloading(core), libraries, folder.name)


def wheels_of_ucx(mpi: OpenMpi) -> list[Transport]:
    """The oldest comes first."""
    return [wheel_ucx(mpi, folder) for folder in sorted(mpi.folder.glob("ucx/*"))]


def libfabric(mpi: OpenMpi) -> list[Transport]:
    library = mpi.folder / "libfabric/libfabric.so.1"
    if not library.exists():
        return []
    env = OVER_LIBFABRIC | CUDA_FIRST
    return [Transport("libfabric", "libfabric", mpi, env, preloading([library]), [library])]


def of_open_mpi(mpi: OpenMpi) -> list[Transport]:
    smcuda = Transport("smcuda", "smcuda", mpi, OVER_SMCUDA | CUDA_FIRST)
    return [smcuda, *libfabric(mpi), *wheels_of_ucx(mpi), packaged_ucx(mpi)]


def of_mpich(mpi: Mpich) -> Transport:
    name = f"mpich-{mpi.version}{'-ucx' if mpi.is_on_ucx else ''}"
    return Transport("ucx" if mpi.is_on_ucx else "mpich", name, mpi, {})
