# gpumem's GSan allocator beside Triton's own. Put Triton 3.8 or 3.9 first in PYTHONPATH.
needs_gpu
needs_module torch
export PYTHONPATH=$BUNDLE/site${PYTHONPATH:+:$PYTHONPATH}
python3 -c 'import triton.experimental.gsan' 2>/dev/null || skip "needs Triton 3.8 or later"
python3 "$BUNDLE/python/gsan_speed.py"
