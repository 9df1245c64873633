#!/bin/bash
# Packs a build, stripped, into a folder that runs anywhere: see tests/gpu/run.sh.
#
#   bundle.sh BUILD_DIR BUNDLE_DIR
set -euo pipefail
shopt -s nullglob

build=$1
bundle=$(realpath -m "$2")
cuda=$TOOLS_DIR/cuda13
rmm=$TOOLS_DIR/rmm
compiled=$build/gpu-only/${GPU_ARCH:-sm_80}

if [ -e "$bundle" ] && [ ! -d "$bundle/checks" ] && [ -n "$(ls -A "$bundle")" ]; then
    echo "bundle.sh: $bundle holds something other than a bundle" >&2
    exit 1
fi
rm -rf "$bundle"
mkdir -p "$bundle"/{ctest,programs,peers} "$compiled"
cp -R tests/gpu/. examples "$bundle"
cp -R python/src "$bundle/site"
meson install -C "$build" --no-rebuild --quiet --destdir "$bundle/prefix"

copy_programs() {
    local target=$1
    shift
    find "$@" -maxdepth 1 -type f -executable -exec cp -t "$target" {} +
}
copy_programs "$bundle/ctest" "$build/ctest"
copy_programs "$bundle/programs" "$build"/{examples/*/,bench/*/,tests/*/,crates/sim/runtime/ctest/}

# compile SOURCE OUTPUT COMPILER [ARGUMENT...]: these are slow, and seldom change.
compile() {
    [ "$compiled/$2" -nt "$1" ] && [ -z "$(find include "$(dirname "$1")" -newer "$compiled/$2")" ] ||
        "$3" "$1" -O2 -o "$compiled/$2" "${@:4}"
}
for source in tests/gpu/kernels/*.cu; do
    name=$(basename "$source" .cu)
    # A line "// nvcc: FLAGS" in the source adds flags.
    flags=$(sed -n 's|^// nvcc: ||p' "$source")
    ! grep -qE '^#include (<gpumem/|"require.cuh")' "$source" || flags+=" -lgpumem"
    compile "$source" "$name" "$cuda/bin/nvcc" -arch="${GPU_ARCH:-sm_80}" -Iinclude -L"$build" \
        -Xcompiler=-Wall,-Wextra,-Werror $flags
    cp "$compiled/$name" "$bundle/programs"
done

peer=(-std=c++20 -shared -fPIC -isystem "$cuda/include" -L"$cuda/lib")
compile bench/peers/cub.cpp cub.so c++ "${peer[@]}" -isystem "$cuda/include/cccl" -lcudart
compile bench/peers/rmm.cpp rmm.so c++ "${peer[@]}" -isystem "$rmm/librmm/include/rapids" \
    -isystem "$rmm/librmm/include" -isystem "$rmm/rapids_logger/include" -L"$rmm/librmm/lib64" \
    -lrmm -lcudart -Wl,--disable-new-dtags,-rpath,'$ORIGIN'
cp "$compiled"/{cub,rmm}.so bench/peers/{peer.h,torch.cpp} "$bundle/peers"

if [ -x "$TOOLS_DIR/openmpi/bin/mpiexec" ]; then
    tests/mpi/pack-openmpi.sh "$bundle/openmpi" "$TOOLS_DIR"
    PKG_CONFIG_PATH=$bundle/prefix/lib/pkgconfig \
        tests/mpi/build-programs.sh "$bundle/openmpi" "$cuda" "$TOOLS_DIR/nccl"
    # The versions of UCX are much alike, so together they compress to a fifth.
    if [ -d "$bundle/openmpi/ucx" ]; then
        (cd "$bundle/openmpi" && python3 -m tarfile --create ucx.tar.xz ucx libucx_cu12.libs &&
            rm -r ucx libucx_cu12.libs)
    fi
fi

# `make test-mpich` has built these.
for mpich in ${MPICH_DIR:-}; do
    [ -e "$mpich/build_stock.done" ] || continue
    packed=$bundle/mpich/$(sed -n 's/^#define MPICH_VERSION "\(.*\)"/\1/p' "$mpich/stock/include/mpi.h")
    ! grep -q libucp.so "$mpich/stock/lib/libmpi.so.12" || packed+=-ucx
    for kind in stock gpumem; do
        mkdir -p "$packed/$kind"
        (cd "$mpich/$kind" && cp --parents --dereference bin/{mpiexec.hydra,hydra_pmi_proxy} \
            lib/libmpi.so.12 include/*.h "$packed/$kind")
        ln -s libmpi.so.12 "$packed/$kind/lib/libmpi.so"
    done
    PKG_CONFIG_PATH=$bundle/prefix/lib/pkgconfig \
        tests/mpi/build-programs.sh "$packed" "$cuda" "$TOOLS_DIR/nccl"
done
cp tests/package/command/accounts.c "$bundle/report"
mkdir "$bundle/mpi"
cp tests/mpi/*.py "$bundle/mpi"

find "$bundle/prefix" -name '*.a' -delete
find "$bundle" -type f -executable -exec sh -c 'strip --strip-unneeded "$@" 2>/dev/null; :' - {} +
cp "$rmm"/*/lib64/*.so "$bundle/peers"
echo "Packed $(du -sh "$bundle" | cut -f1): copy $bundle to the GPU machine and run its run.sh"
