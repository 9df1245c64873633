from pathlib import Path

from spack.package import Executable, SkipTest, depends_on, license, requires, variant, version
from spack_repo.builtin.build_systems.meson import MesonPackage


class Gpumem(MesonPackage):
    """The GPU memory layer for MPI and NCCL programs. It needs no CUDA to build."""

    # This is the checkout that holds the recipe.
    git = Path(__file__).resolve().parents[6].as_uri()

    license("MIT OR Apache-2.0")

    version("main", branch="main")

    variant("simulator", default=True, description="Install the simulated GPU")

    depends_on("c", type="build")
    depends_on("binutils", type="build")
    depends_on("meson@1:", type="build")
    depends_on("python@3.10:", type="build")
    depends_on("rust@1.88:", type="build")

    requires("platform=linux")
    requires("target=x86_64:", "target=aarch64:", msg="gpumem runs on x86-64 and aarch64")

    def meson_args(self):
        return [f"-Dsimulator={str(self.spec.satisfies('+simulator')).lower()}"]

    def test_doctor(self):
        """The installation works on the simulated GPU."""
        if self.spec.satisfies("~simulator"):
            raise SkipTest("needs +simulator")
        Executable(self.prefix.bin.gpumem)("doctor", "--sim")
