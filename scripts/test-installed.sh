#!/bin/sh
# Installs a build into a temporary folder, and runs the C suite under ctest against that copy.
#
#   test-installed.sh BUILD_DIR
set -eu

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

meson install -C "$1" --no-rebuild --quiet --destdir "$scratch/prefix"
export PKG_CONFIG_PATH="$scratch/prefix/lib/pkgconfig"
cmake -S ctest -B "$scratch/ctest" -G Ninja --log-level=WARNING \
    -DCUDA_DIR="$TOOLS_DIR/cuda13" -DNCCL_DIR="$TOOLS_DIR/nccl"
cmake --build "$scratch/ctest"
ctest --test-dir "$scratch/ctest" --parallel "$(nproc)" --output-on-failure --no-tests=error
