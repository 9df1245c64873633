#!/bin/bash
# Builds Debian's MPICH 4.0.2 with CUDA into DIR/stock, and relinks it on gpumem into DIR/gpumem.
#
#   build-mpich.sh DIR CUDA_DIR LIBCUDA
#
# pkg-config must find gpumem. LIBCUDA is any libcuda.so.1 to link against. MPICH_TARBALL names the
# source where apt cannot fetch it, and CUDA_SM the GPU's architecture. Finished steps are skipped.
set -euo pipefail

mkdir -p "$1"
cd "$1"
top=$PWD cuda=$2 libcuda=$3
source=$top/mpich-4.0.2
export PATH=$cuda/bin:$PATH MAKEFLAGS=-j$(nproc)
export LIBRARY_PATH=$top/link:$cuda/lib LD_LIBRARY_PATH=$top/link:$cuda/lib

for tool in autoreconf automake libtool g++; do
    command -v $tool >/dev/null || {
        echo "$0: $tool is missing; Debian has it in autoconf, automake, libtool-bin or g++" >&2
        exit 1
    }
done

# Uses the machine's own Debian mirror, with lists of our own so that no root is needed.
download() {
    local mirror
    # shellcheck disable=SC2016
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Codename: bookworm' 'Origin: Debian' | sed -n 1p)
    [ -n "$mirror" ] || {
        echo "apt knows no Debian 12 mirror: set MPICH_TARBALL to mpich_4.0.2.orig.tar.xz"
        return 1
    }
    mkdir -p apt/lists/partial apt/parts
    echo "deb-src [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror bookworm main" >apt/sources.list
    local options=(-oDir::Etc::SourceList="$top/apt/sources.list" -oDir::Etc::SourceParts="$top/apt/parts"
        -oDir::State::Lists="$top/apt/lists" -oDir::Cache="$top/apt")
    apt-get "${options[@]}" update
    apt-get "${options[@]}" source --tar-only mpich
}

# Neither edit touches MPL: they make yaksa, the datatype engine, build quickly and with CUDA 13.
unpack() {
    [ -n "${MPICH_TARBALL:-}" ] || download
    tar xf "${MPICH_TARBALL:-mpich_4.0.2.orig.tar.xz}"
    cd "$source/modules/yaksa"
    # Derived datatypes then take the generic path, which saves 270 runs of nvcc.
    sed -i 's/^derived_types = .*/derived_types = []/' src/backend/gencomm.py
    sed -i -e 's/struct cudaDeviceProp prop;/int mode;/' -e 's/prop\.computeMode/mode/' \
        -e 's/cudaGetDeviceProperties(&prop, i)/cudaDeviceGetAttribute(\&mode, cudaDevAttrComputeMode, i)/' \
        src/backend/cuda/hooks/yaksuri_cuda_init_hooks.c
    for backend in seq cuda; do
        python3 src/backend/$backend/genpup.py --pup-max-nesting=0
    done
    autoreconf --force --install
}

build_stock() {
    mkdir -p build link
    ln -sf "$libcuda" link/libcuda.so
    ln -sf "$libcuda" link/libcuda.so.1
    cd build
    # The probe asks for the 32-bit form of this call, which the simulator lacks.
    export ac_cv_lib_cuda_cuMemGetAddressRange=yes
    "$source/configure" --prefix="$top/install" --with-device=ch4:ofi:sockets --with-libfabric=embedded \
        --with-cuda="$cuda" --with-cuda-sm="${CUDA_SM:-90}" --with-pm=hydra --without-{hip,ze,hwloc} \
        --disable-{fortran,cxx,romio,static,dependency-tracking,maintainer-mode} --enable-fast=O2 \
        --disable-{psm,psm2,psm3,verbs,efa,usnic,mrail,gni,bgq,udp,rxd,rstream,perf,hook_debug,shm,tcp,rxm}
    # Without CUDA, MPL would quietly treat every pointer as the host's.
    grep 'define MPL_HAVE_CUDA' src/mpl/include/mplconfig.h
    make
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

# The steps of docs/mpich.md.
relink() {
    cd build
    touch src/mpl/src/gpu/{mpl_gpu_cuda.c,mpl_gpu_common.c,mpl_gpu_cuda_kernels.cu}
    make install LIBS="$(pkg-config --libs gpumem-mpich-4.0) -Wl,-rpath,$(pkg-config --variable=libdir gpumem)"
    cp -aT "$top/install" "$top/gpumem"
}

trap '[ $? -eq 0 ] || tail -n 20 "$top/$step.log" >&2' EXIT
for step in unpack build_stock build_tests relink; do
    [ ! -e $step.done ] || continue
    echo "MPICH 4.0.2: $step (see $top/$step.log)"
    ($step) >$step.log 2>&1
    touch $step.done
done
