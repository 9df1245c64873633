#!/bin/bash
# Copies what jobs need of conda-forge's Open MPI and UCX into DIR/stock, which runs from anywhere
# with the settings in launch.py. The libraries that ranks preload in place of conda-forge's go
# into DIR/ucx/VERSION and DIR/libfabric, if they are installed.
#
#   pack-openmpi.sh DIR TOOLS_DIR
set -euo pipefail
shopt -s nullglob

top=$(realpath -m "$1") tools=$(realpath "$2")
stock=$top/stock
shrink=$(realpath "$(dirname "$0")")/shrink_library.py
rm -rf "$top"/{stock,ucx,libucx_cu12.libs,libfabric}
mkdir -p "$stock"
cd -P "$tools/openmpi"

cp --parents --dereference bin/{mpiexec,prterun} lib/libmpi.so.40 lib/openmpi/mca_*.so \
    lib/ucx/lib{ucm_cuda,uct_cuda,uct_cma}.so.0 "$stock"
ldd bin/{mpiexec,prterun} lib/libmpi.so | awk -v prefix="$PWD/" 'index($3, prefix) == 1 {print $3}' |
    xargs realpath --no-symlinks | sort -u | xargs cp --dereference --target-directory "$stock/lib"
find "$stock" -type f -exec strip --strip-unneeded {} +
ln -s libmpi.so.40 "$stock/lib/libmpi.so"
cp --parents --recursive include/{mpi.h,mpi_portable_platform.h,uc[mpst]} etc/{*-mca-params.conf,ucx} \
    share/{openmpi,pmix,prte}/*.txt "$stock"

for wheel in "$tools"/ucx/*; do
    packed=$top/ucx/$(basename "$wheel" | cut -d. -f1-3)
    mkdir -p "$packed/ucx" "$top/libucx_cu12.libs"
    for library in libuc{m,p,s,t}.so.0 ucx/lib{ucm_cuda,uct_cuda,uct_cma}.so.0; do
        python3 "$shrink" "$wheel/libucx/lib/$library" "$packed/$library"
    done
    # The run path of each libucm_cuda leads here. A runtime's name has a hash, so none clash.
    for runtime in "$wheel"/libucx_cu12.libs/libcudart-*; do
        python3 "$shrink" "$runtime" "$top/libucx_cu12.libs/${runtime##*/}"
    done
done
if [ -d "$tools/libfabric/lib" ]; then
    cp -R "$tools/libfabric/lib" "$top/libfabric"
fi
