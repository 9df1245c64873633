# Two ranks all-reduce in registered buffers, which the preloaded gpumem serves.
needs_gpu
NCCL_DEBUG=WARN LD_PRELOAD=libgpumem.so.1 "$PROGRAMS/nccl-all-reduce" | tee out.log
[ "$(grep -cE 'gpumem served ([4-9]|[0-9]{2,}) allocations' out.log)" -eq 2 ]
