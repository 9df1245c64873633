# Stock MPICH under `gpumem run`.
# alone
# timeout: 180
needs_mpich
run_mpi --timeout 100 preloaded
