# The examples of a process-wide PyTorch allocator, and of a pool that is registered with NCCL.
# timeout: 120
needs_gpu
needs_module torch
unshare --map-root-user --net true || skip "needs a network namespace"
export PYTHONPATH=$BUNDLE/site${PYTHONPATH:+:$PYTHONPATH}
python3 "$BUNDLE/examples/python/torch_allocator.py"
# Two ranks pose as separate hosts, since NCCL refuses them one GPU otherwise.
export WORLD_SIZE=2 LOCAL_RANK=0 MASTER_ADDR=127.0.0.1 MASTER_PORT=29500
export NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 NCCL_RAS_ENABLE=0
unshare --map-root-user --net python3 "$BUNDLE/mpi/loopback.py" bash -ec '
    RANK=1 NCCL_HOSTID=second python3 "$0" &
    RANK=0 NCCL_HOSTID=first python3 "$0"
    wait $!' "$BUNDLE/examples/python/torch_nccl_pool.py"
