# Packaged Open MPI over UCX and smcuda, and UCX beside gpumem in every order of starting.
# timeout: 180
needs_open_mpi
run_mpi --timeout 100 open-mpi beside-ucx leak staged
