"""Each test runs in a forked child, because the library's state lasts as long as its process.

pytest's own process therefore never loads the library. `make test-python` sets BUILD_DIR.
"""

import ctypes
import multiprocessing
import os
import traceback

import pytest
from places import BUILD, SOURCE


@pytest.fixture(autouse=True)
def simulated_gpu(monkeypatch):
    """The surroundings for the test, and for the programs that it starts."""
    for name in list(os.environ):
        if name.startswith(("GPUMEM_", "TRITON_", "PYTORCH_", "CUDA_VISIBLE")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{BUILD}/sim:{BUILD}")
    monkeypatch.setenv("PYTHONPATH", str(SOURCE))
    monkeypatch.setenv("TRITON_GSAN_CLOCK_BUFFER_SIZE", "4")


def run_test(function, arguments, pipe):
    try:
        ctypes.CDLL(str(BUILD / "sim" / "libcuda.so.1"))
        ctypes.CDLL(str(BUILD / "libgpumem.so.1"))
        function(**arguments)
        pipe.send(("passed", ""))
    except pytest.skip.Exception as reason:
        pipe.send(("skipped", str(reason)))
    except BaseException:
        pipe.send(("failed", traceback.format_exc()))


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    code = pyfuncitem.obj.__code__
    arguments = {name: pyfuncitem.funcargs[name] for name in code.co_varnames[: code.co_argcount]}
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=run_test, args=(pyfuncitem.obj, arguments, theirs))
    child.start()
    theirs.close()
    try:
        outcome, text = ours.recv()
    except EOFError:
        outcome, text = "failed", "the test's process died"
    child.join()
    if outcome == "skipped":
        pytest.skip(text)
    if outcome == "failed" or child.exitcode != 0:
        pytest.fail(f"{text}\nexit status {child.exitcode}", pytrace=False)
    return True
