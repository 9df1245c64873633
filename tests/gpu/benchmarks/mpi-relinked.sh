# The relinked MPICH beside the stock one.
# timeout: 180
needs_gpu
needs_mpich
run_mpi bench
