# mpi4py sends CuPy's and PyTorch's memory over each MPI.
# alone
# timeout: 300
needs_gpu
needs_open_mpi
for module in mpi4py cupy torch; do needs_module $module; done
run_mpi --ranks 18 --timeout 90 frameworks pool-arrays
