# Open MPI over a UCX that tells buffers apart by their handles' bytes.
# timeout: 150
needs_open_mpi
unpack_ucx || skip "the bundle has no older UCX"
run_mpi --timeout 100 older-ucx
