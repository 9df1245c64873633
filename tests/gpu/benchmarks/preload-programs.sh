# PyTorch, CuPy and Thrust under the preload library: the same results, their speed and memory.
# timeout: 60
needs_gpu
needs_module torch
needs_module cupy
needs_module pynvml
python3 "$BUNDLE/preload/compare.py"
