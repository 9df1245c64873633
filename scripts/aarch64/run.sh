#!/bin/bash
# Cross-builds for aarch64, and runs the C suite there under qemu-user.
#
#   run.sh check                  type-checks the workspace
#   run.sh build DIR              builds everything in DIR
#   run.sh test DIR [ARGUMENT...] builds, and gives the arguments to run-suite
#   run.sh with COMMAND...        runs the command with Cargo set to that target
set -euo pipefail

target=aarch64-unknown-linux-gnu
action=$1

skip() {
    if [ "${GPUMEM_TEST_NO_SKIP:-}" = 1 ]; then
        echo "The aarch64 $action needs $1." >&2
        exit 1
    fi
    echo "Skipped the aarch64 $action: it needs $1."
    exit 0
}

need() {
    command -v "$1" >/dev/null || skip "$2"
}

# Without rustup's target, conda-forge's build of the oldest Rust that Cargo.toml allows serves.
find_rust() {
    [ ! -d "$(rustc --print target-libdir --target $target)" ] || return 0
    local version toolchain
    version=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
    toolchain=$TOOLS_DIR/rust-$version
    if [ ! -d "$toolchain/lib/rustlib/$target" ]; then
        need micromamba "\`rustup target add $target\`, or micromamba"
        micromamba create --yes --quiet --prefix "$toolchain" --channel conda-forge --no-deps \
            "rust=$version" "rust-std-$target=$version" "rust-std-$(uname -m)-unknown-linux-gnu=$version" ||
            skip "Rust $version from conda-forge"
    fi
    export RUSTC=$toolchain/bin/rustc
}

if [ "$action" = check ]; then
    find_rust
    cargo check --quiet --locked --target $target --workspace --exclude gpumem-headers
    echo "The workspace type-checks for $target with $(${RUSTC:-rustc} --version)."
    exit
fi

if [ "$action" = with ]; then
    GPUMEM_TEST_NO_SKIP=1 find_rust
    CARGO_BUILD_TARGET=$target exec "${@:2}"
fi

build=$(realpath -m "$2")
need aarch64-linux-gnu-gcc "the packages gcc-aarch64-linux-gnu and libc6-dev-arm64-cross"
if [ "$action" = test ]; then
    need qemu-aarch64 "the package qemu-user"
    scripts/setup.sh "$TOOLS_DIR" qemu || skip "conda-forge's qemu, through micromamba"
fi
find_rust
scripts/setup.sh "$TOOLS_DIR" aarch64-cuda13 aarch64-nccl || skip "NVIDIA's aarch64 wheels from PyPI"

[ -f "$build/build.ninja" ] ||
    meson setup "$build" --cross-file scripts/aarch64/cross.ini --buildtype=debug --prefix=/ --libdir=lib \
        --werror -Dtests=true -Dsdk_dir="$TOOLS_DIR/aarch64"
export CARGO_BUILD_TARGET=$target CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
# Unoptimised code is too slow under the emulator. The debug assertions stay on.
CARGO_PROFILE_DEV_OPT_LEVEL=1 ninja -C "$build"
[ "$action" = test ] || exit 0

if qemu-aarch64 --version | grep -q 'version [1-7]\.'; then
    # Grace systems have pages of 64 KiB.
    export QEMU_PAGESIZE=${QEMU_PAGESIZE:-65536}
else
    echo "Skipped pages of 64 KiB: they need qemu 7 or older. The suite runs with this machine's."
fi
export QEMU_LD_PREFIX=$build/sysroot
python3 scripts/aarch64/sysroot.py "$QEMU_LD_PREFIX" /usr/aarch64-linux-gnu/lib \
    "$TOOLS_DIR"/aarch64/{cuda13,nccl}/lib
export SUITE_EMULATOR=$PWD/scripts/aarch64/emulator.sh SUITE_SLOWDOWN=${SUITE_SLOWDOWN:-5}
LD_LIBRARY_PATH=$build/sim:$build "$SUITE_EMULATOR" "$build/ctest/run-suite" "${@:3}"
