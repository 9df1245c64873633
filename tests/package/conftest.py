import pytest
from support import BUILD, run


@pytest.fixture(scope="session")
def prefix(tmp_path_factory):
    """The build, installed outside the checkout and then moved."""
    folder = tmp_path_factory.mktemp("install")
    run("meson", "install", "-C", BUILD, "--no-rebuild", "--destdir", folder / "staged")
    return (folder / "staged").rename(folder / "moved")


@pytest.fixture(scope="session")
def lib_dir(prefix):
    return prefix / "lib"


@pytest.fixture(scope="session")
def sim_dir(lib_dir):
    return lib_dir / "gpumem" / "sim"
