"""The build's lists are written out, so a file that they miss would silently not be built."""

import re

import pytest
from support import ROOT


@pytest.mark.parametrize(
    ("listing", "pattern"),
    [
        ("abi/meson.build", "*.txt"),
        ("bench/meson.build", "*.c"),
        ("ctest/targets.txt", "**/*.c"),
    ],
)
def test_every_file_is_listed(listing, pattern):
    folder = (ROOT / listing).parent
    present = {str(path.relative_to(folder)) for path in folder.glob(pattern)}
    listed = set(re.findall(r"[\w./-]+", (ROOT / listing).read_text()))
    assert present
    assert present - listed == set()
