import copy
import ctypes
import os
import pickle
import re
import sys
from types import SimpleNamespace

import gpumem
import pytest
from places import BUILD, DEMO, ROOT, run

MIB = 1 << 20


def view_of(buffer, offset=0, readonly=False, **fields):
    interface = buffer.__cuda_array_interface__ | {"data": (buffer.ptr + offset, readonly)}
    return SimpleNamespace(__cuda_array_interface__=interface | fields)


def in_peer(exported, statement):
    code = f"import gpumem; buffer = gpumem.import_buffer({exported!r}); {statement}"
    return run(sys.executable, "-c", code).strip()


def test_demo():
    assert run(sys.executable, DEMO).count("every byte is right") == 2


def test_importing_loads_nothing():
    code = (
        "import sys, gpumem, gpumem.cuda_utils, gpumem.gsan_allocator;"
        "maps = open('/proc/self/maps').read();"
        "frameworks = {'torch', 'cupy', 'triton'} & set(sys.modules);"
        "print('libgpumem' in maps, 'libcuda' in maps, frameworks)"
    )
    assert run(sys.executable, "-c", code).split() == ["False", "False", "set()"]


def test_the_library_and_simulator_are_located():
    assert gpumem.library_path().samefile(BUILD / "libgpumem.so.1")
    assert gpumem.simulator_dir().samefile(BUILD / "sim")


def test_an_array_is_zero_and_describes_itself():
    buffer = gpumem.allocate((3, 5), "<f4", device=1)
    assert (buffer.shape, buffer.typestr, buffer.nbytes, buffer.device) == ((3, 5), "<f4", 60, 1)
    assert buffer.read() == bytes(60)
    buffer.write(bytearray(b"abcd"), 56)
    assert buffer.read(55, 3) == b"\0ab"
    assert buffer.__cuda_array_interface__ == {
        "version": 3,
        "data": (buffer.ptr, False),
        "shape": (3, 5),
        "typestr": "<f4",
        "strides": None,
        "stream": None,
    }
    assert gpumem.allocate(1).device == 1


def test_memory_goes_once_by_close_or_with_the_last_reference():
    os.environ["GPUMEM_CACHE_KEEP"] = "always"
    with gpumem.allocate(3 * MIB) as closed:
        dropped = gpumem.allocate(1)
        assert gpumem.stats()[:2] == (2, 6 * MIB)
    closed.close()
    del dropped
    assert gpumem.stats().live_blocks == 0
    assert gpumem.stats().cached_bytes == 6 * MIB
    gpumem.trim()
    assert gpumem.stats().cached_bytes == 0
    for use in (closed.read, lambda: gpumem.export_buffer(closed)):
        with pytest.raises(ValueError, match="closed"):
            use()


def test_a_forked_child_frees_nothing():
    buffer = gpumem.allocate(1)
    if os.fork() == 0:
        try:
            buffer.close()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.wait()[1] == 0
    assert buffer.read() == b"\0"


@pytest.mark.parametrize(
    ("arguments", "kind"),
    [
        ((-1,), ValueError),
        ((1.5,), TypeError),
        ((1, "|O8"), ValueError),
        ((1 << 64,), OverflowError),
        ((1, "|u1", 1 << 32), OverflowError),
    ],
)
def test_bad_allocations(arguments, kind):
    with pytest.raises(kind):
        gpumem.allocate(*arguments)


def test_an_error_keeps_its_status_between_processes():
    with pytest.raises(gpumem.Error) as caught:
        gpumem.allocate(1 << 40)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.status, str(error)) == (gpumem.Status.OUT_OF_MEMORY, str(caught.value))


def test_copies_stay_inside_the_array():
    buffer = gpumem.allocate(10)
    for offset, size in [(-1, 1), (5, 6), (11, None), (5, -1)]:
        with pytest.raises(ValueError, match="not in 10 bytes"):
            buffer.read(offset, size)
    with pytest.raises(ValueError, match="not in 10 bytes"):
        buffer.write(bytes(11))
    with pytest.raises(TypeError):
        buffer.write(5)
    with pytest.raises(TypeError, match="export_buffer"):
        copy.copy(buffer)


def test_the_stride_of_an_axis_of_one_does_not_matter():
    buffer = gpumem.allocate(256)
    buffer.write(bytes(range(256)))
    row = view_of(buffer, shape=(1, 8), strides=(2, 2), typestr="<f2")
    assert gpumem.import_buffer(gpumem.export_buffer(row)).read() == bytes(range(16))


def test_the_statistics_have_every_field_of_the_header():
    header = (ROOT / "include" / "gpumem" / "gpumem.h").read_text()
    fields = header.partition("} gpumem_stats_t;")[0].rpartition("typedef struct")[2]
    assert list(gpumem.stats()._fields) == re.findall(r"uint64_t (\w+);", fields)


def test_a_peer_gets_the_same_view():
    buffer = gpumem.allocate(256)
    buffer.write(bytes(range(256)))
    part = gpumem.export_buffer(view_of(buffer, 100, shape=(2, 2), strides=(2, 1)))
    assert in_peer(part, "print(list(buffer.read())); buffer.write(b'x')") == "[100, 101, 102, 103]"
    assert buffer.read(99, 3) == b"cxe"

    backwards = view_of(buffer, 200, True, shape=(4, 3), strides=(-64, 4), typestr="<i4")
    imported = gpumem.import_buffer(pickle.loads(pickle.dumps(gpumem.export_buffer(backwards))))
    assert imported.__cuda_array_interface__ == backwards.__cuda_array_interface__
    with pytest.raises(ValueError, match="not contiguous"):
        imported.read()
    with pytest.raises(ValueError, match="read-only"):
        imported.write(b"x")


def test_an_export_waits_for_queued_work():
    buffer = gpumem.allocate(MIB)
    write_later = ctypes.CDLL("libcuda.so.1").gpumem_sim_write_later
    assert write_later(None, ctypes.c_uint64(buffer.ptr), ctypes.c_size_t(MIB), 7, 1000) == 0
    assert in_peer(gpumem.export_buffer(buffer), "print(set(buffer.read()))") == "{7}"


def test_an_empty_array_travels():
    imported = gpumem.import_buffer(gpumem.export_buffer(gpumem.allocate((0, 3), "<f8")))
    assert (imported.shape, imported.ptr, imported.read()) == ((0, 3), 0, b"")


def test_bad_exports():
    buffer = gpumem.allocate(2 * MIB)
    with pytest.raises(TypeError, match="bytes has no __cuda_array_interface__"):
        gpumem.export_buffer(b"host")
    for outside in (view_of(buffer, 1), view_of(buffer, shape=(2,), strides=(-1,))):
        with pytest.raises(ValueError, match="outside its buffer"):
            gpumem.export_buffer(outside)
    with pytest.raises(ValueError, match="masked"):
        gpumem.export_buffer(view_of(buffer, mask=buffer))


def test_bad_imports():
    buffer = gpumem.allocate(2 * MIB)
    exported = gpumem.export_buffer(buffer)
    for length in range(len(exported)):
        with pytest.raises(ValueError, match=r"not from this version|damaged"):
            gpumem.import_buffer(exported[:length])
    with pytest.raises(ValueError, match="outside its buffer"):
        gpumem.import_buffer(exported.replace(b"|u1", b"<u2"))
    buffer.close()
    with pytest.raises(gpumem.Error) as caught:
        gpumem.import_buffer(exported)
    assert caught.value.status == gpumem.Status.STALE_HANDLE
