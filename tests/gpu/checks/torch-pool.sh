needs_gpu
needs_module torch
LD_PRELOAD=libgpumem.so.1 python3 -X faulthandler "$BUNDLE/torch_checks.py" nccl-pool
