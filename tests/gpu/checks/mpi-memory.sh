# Each MPI sends stream-ordered memory, and derived datatypes.
# alone
# timeout: 180
needs_open_mpi
run_mpi --timeout 80 pool datatypes
