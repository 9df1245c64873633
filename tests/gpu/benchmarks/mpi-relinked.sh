# The relinked MPICH beside the stock one, under MPS.
# timeout: 180
needs_gpu
needs_mpich
run_mpi bench --mps
