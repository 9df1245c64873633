#!/bin/bash
# Builds MPICH with CUDA by `gpumem build-mpich` into DIR/gpumem, and without gpumem into DIR/stock.
#
#   build-mpich.sh DIR CUDA_DIR LIBCUDA [STEP]...
#
# PATH must hold gpumem. LIBCUDA is any libcuda.so.1 to link against. Finished steps are skipped.
# The source is that of DEBIAN_RELEASE (bookworm has 4.0.2, and trixie 4.2.1), or MPICH_TARBALL.
# MPICH_UCX names a UCX to use in place of libfabric, and CUDA_SM the GPU's architecture.
# MPICH_QUICK=1 builds in half the time, and makes host messages slower.
set -euo pipefail

here=$(realpath "$(dirname "$0")")
mkdir -p "$1"
cd "$1"
top=$PWD cuda=$2 libcuda=$3
source=$top/source
shift 3
export PATH=$cuda/bin:$PATH MAKEFLAGS=-j$(nproc)
export LIBRARY_PATH=$top/link:$cuda/lib LD_LIBRARY_PATH=$top/link:$cuda/lib

for tool in autoreconf automake libtool g++; do
    command -v $tool >/dev/null || {
        echo "$0: $tool is missing; Debian has it in autoconf, automake, libtool-bin or g++" >&2
        exit 1
    }
done

# Neither edit touches MPL: they make yaksa, the datatype engine, build quickly and with CUDA 13.
unpack() {
    [ -n "${MPICH_TARBALL:-}" ] || "$here/debian-source.sh" "${DEBIAN_RELEASE:-bookworm}" mpich
    mkdir -p "$source"
    tar xf "${MPICH_TARBALL:-$(echo mpich_*.orig.tar.*z)}" --strip-components=1 -C "$source"
    cd "$(find "$source" -type d -name yaksa -print -quit)"
    # Only plain vectors keep their kernels, which saves 250 runs of nvcc.
    sed -i 's/^derived_types = .*/derived_types = ["hvector"]/' src/backend/gencomm.py
    sed -i -e 's/struct cudaDeviceProp prop;/int mode;/' -e 's/prop\.computeMode/mode/' \
        -e 's/cudaGetDeviceProperties(&prop, i)/cudaDeviceGetAttribute(\&mode, cudaDevAttrComputeMode, i)/' \
        src/backend/cuda/hooks/yaksuri_cuda_init_hooks.c
    for backend in seq cuda; do
        python3 src/backend/$backend/genpup.py --pup-max-nesting=2
    done
    autoreconf --force --install
}

relink() {
    mkdir -p link
    ln -sf "$libcuda" link/libcuda.so
    ln -sf "$libcuda" link/libcuda.so.1
    # The probe asks for the 32-bit form of this call, which the simulator lacks.
    export ac_cv_lib_cuda_cuMemGetAddressRange=yes
    local options=(--with-device=ch4:ofi:sockets --with-libfabric=embedded
        --disable-{psm,psm2,psm3,opx,verbs,efa,usnic,mrail,gni,bgq,udp,rxd,rstream,perf,hook_debug,shm,tcp,rxm})
    [ -z "${MPICH_UCX:-}" ] || options=(--with-device=ch4:ucx --with-ucx="$MPICH_UCX")
    if [ -n "${MPICH_QUICK:-}" ]; then
        options+=(--enable-fast=O1 --disable-ch4-{netmod,shm}-inline)
    else
        options+=(--enable-fast=O2)
    fi
    gpumem build-mpich "$source" --prefix install --build build --cuda "$cuda" -- "${options[@]}" \
        --with-cuda-sm="${CUDA_SM:-90}" --with-pm=hydra --without-{hip,ze,hwloc} \
        --disable-{fortran,cxx,static,dependency-tracking,maintainer-mode}
    cp -aT install gpumem
}

# This undoes the relink, as docs/mpich.md describes.
build_stock() {
    cd build
    rm -f src/mpl/src/gpu/mpl_gpu_{cuda.c,common.c,cuda_kernels.cu}
    make -C src/mpl clean
    make install
    cp -aT "$top/install" "$top/stock"
}

# MPICH's own GPU tests go into DIR/tests, with one list for all of them.
build_tests() {
    mkdir -p build-tests tests
    cd build-tests
    "$source/test/mpi/configure" --with-mpi="$top/install" --with-cuda="$cuda" \
        --enable-gpu-tests-only --disable-{fortran,cxx,dependency-tracking}
    make -C dtpools
    make -C util
    for group in coll pt2pt rma; do
        grep '^[a-z]' "$source/test/mpi/$group/testlist.gpu" >list
        for program in $(cut -d' ' -f1 list | sort -u); do
            make -C $group "$program"
            cp "$group/$program" "$top/tests/"
        done
    done
    grep -h '^[a-z]' "$source"/test/mpi/{coll,pt2pt,rma}/testlist.gpu >"$top/tests/list"
}

trap '[ $? -eq 0 ] || tail -n 20 "$top/$step.log" >&2' EXIT
for step in unpack relink build_stock "$@"; do
    [ ! -e $step.done ] || continue
    echo "MPICH: $step (see $top/$step.log)"
    ($step) >$step.log 2>&1
    touch $step.done
done
