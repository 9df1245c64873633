# PyTorch's cudaMallocAsync back end beside Open MPI: the same losses, its speed and its memory.
# timeout: 180
needs_gpu
needs_module torch
needs_open_mpi
python3 "$BUNDLE/pool/training.py" "$BUNDLE/openmpi/stock/lib/libmpi.so.40"
