# The relinked MPICH, however the program is linked, with and without the interception.
# alone
# timeout: 300
needs_mpich
run_mpi --timeout 100 cases example
