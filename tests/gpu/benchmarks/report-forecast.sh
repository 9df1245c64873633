# What the summary predicts that --cache saves in a step of the halo exchange, beside what it does save.
# timeout: 120
needs_gpu
needs_open_mpi
run_mpi forecast --mps
