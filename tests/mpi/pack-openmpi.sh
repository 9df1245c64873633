#!/bin/bash
# Copies what jobs need of conda-forge's Open MPI and UCX into DIR/stock, which runs from anywhere
# with the settings in launch.py.
#
#   pack-openmpi.sh DIR CONDA_PREFIX
set -euo pipefail

stock=$(realpath -m "$1")/stock
rm -rf "$stock"
mkdir -p "$stock"
cd "$2"

cp --parents --dereference bin/{mpiexec,prterun} lib/libmpi.so.40 lib/openmpi/mca_*.so \
    lib/ucx/lib{ucm_cuda,uct_cuda,uct_cma}.so.0 "$stock"
ldd bin/{mpiexec,prterun} lib/libmpi.so | awk -v prefix="$PWD/" 'index($3, prefix) == 1 {print $3}' |
    xargs realpath --no-symlinks | sort -u | xargs cp --dereference --target-directory "$stock/lib"
find "$stock" -type f -exec strip --strip-unneeded {} +
ln -s libmpi.so.40 "$stock/lib/libmpi.so"
cp --parents --recursive include/{mpi.h,mpi_portable_platform.h,uc[mpst]} etc/{*-mca-params.conf,ucx} \
    share/{openmpi,pmix,prte}/*.txt "$stock"
