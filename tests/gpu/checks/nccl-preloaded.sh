# NCCL's all-reduce, registration and windows get the driver's own answers under `gpumem run`.
needs_gpu
NCCL_DEBUG=WARN gpumem run -- "$PROGRAMS/nccl-all-reduce" 2>&1 | tee out.log
[ "$(grep -cE 'gpumem served ([4-9]|[0-9]{2,}) allocations' out.log)" -eq 2 ]
! grep -E 'NCCL WARN|gpumem\[.*(warning|error)' out.log
