"""On gpumem's allocator, GSan reports planted races and passes correct kernels.

A report ends its CUDA context, so each case runs in a process of its own.
"""

import os
import subprocess
import sys
from pathlib import Path

import gpumem
import triton
import triton.language as tl
from gpumem import gsan_allocator
from triton.experimental import gsan

PROGRAMS = 16
BLOCK = 128


@triton.jit
def fill(out, stride, BLOCK: tl.constexpr):
    """The programs' blocks overlap if the stride is below BLOCK."""
    offsets = tl.program_id(0) * stride + tl.arange(0, BLOCK)
    tl.store(out + offsets, offsets)


def new_tensor(**pool_options):
    import torch

    pool = gsan.create_mem_pool(**pool_options)
    with torch.cuda.use_mem_pool(pool):
        tensor = torch.empty(PROGRAMS * BLOCK, dtype=torch.int32, device="cuda")
    assert gsan_allocator.is_write_once_allocation(tensor.data_ptr()) == bool(pool_options)
    return pool, tensor


def run_fill(tensor, stride):
    fill[(PROGRAMS,)](tensor, stride, BLOCK)
    return tensor.tolist()


def correct(**pool_options):
    from triton.experimental.gsan._utils import uint8_cuda_tensor_from_ptr

    pool, tensor = new_tensor(**pool_options)
    _, _, shadow, shadow_size = gsan_allocator.export_allocation_memhandle_regions(
        tensor.data_ptr()
    )
    shadow = uint8_cuda_tensor_from_ptr(shadow, shadow_size, 0)
    assert not shadow.any()
    assert run_fill(tensor, BLOCK) == list(range(PROGRAMS * BLOCK))
    assert shadow.any(), "the kernel recorded nothing in gpumem's shadow"
    return pool, tensor


def correct_twice():
    _pool, tensor = correct()
    run_fill(tensor, BLOCK)


def race():
    _pool, tensor = new_tensor()
    run_fill(tensor, 0)


def written_once():
    correct(write_once=True)


def written_twice():
    _pool, tensor = correct(write_once=True)
    run_fill(tensor, BLOCK)


def correct_after_reset():
    correct()
    gsan.reset()
    correct()


#: Each case, with the report that it must draw.
CASES = {correct_twice: None, race: "Write after write race detected"}
if hasattr(gsan, "reset"):
    CASES |= {
        written_once: None,
        written_twice: "written more than once",
        correct_after_reset: None,
    }


def main():
    print("Triton", triton.__version__)
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    children = {
        case: subprocess.Popen([sys.executable, __file__, case.__name__], **options)
        for case in CASES
    }
    failed = False
    for case, child in children.items():
        output, report = child.communicate()[0], CASES[case]
        is_right = child.returncode != 0 and report in output if report else child.returncode == 0
        outcome = f"reported: {report}" if report else "passed"
        print(f"{case.__name__}: {outcome if is_right else 'WRONG ' + output[-3000:]}")
        failed |= not is_right
    compiled = list(Path(os.environ["TRITON_CACHE_DIR"]).rglob("gsan_allocator*"))
    assert not compiled, f"Triton built its own allocator: {compiled}"
    sys.exit(failed)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    gpumem.use_in_triton()
    triton.knobs.compilation.instrumentation_mode = "gsan"
    globals()[sys.argv[1]]()
