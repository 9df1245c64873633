# The warm ncclMemAlloc pair in processes that have started UCX.
needs_open_mpi
ucx=$BUNDLE/openmpi/stock/lib
LD_LIBRARY_PATH=$LD_LIBRARY_PATH:$ucx UCX_MODULE_DIR=$ucx/ucx \
    "$PREFIX/libexec/gpumem/gpumem-bench" ${SIMULATED:+--quick} alloc-ucx
