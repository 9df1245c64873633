# Two ranks all-reduce in 1,000 buffers of one heap, after one registration.
# timeout: 90
needs_gpu
NCCL_DEBUG=WARN "$PROGRAMS/heap-all-reduce" | tee out.log
[ "$(grep -c 'sums are right in 1000 buffers' out.log)" -eq 2 ]
