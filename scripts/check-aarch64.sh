#!/bin/sh
# Type-checks the workspace for aarch64, with the installed toolchain if it has that target, or else
# with conda-forge's build of the oldest Rust that Cargo.toml allows.
set -eu

target=aarch64-unknown-linux-gnu
if [ ! -d "$(rustc --print target-libdir --target $target)" ]; then
    version=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
    toolchain=$TOOLS_DIR/rust-$version
    if [ ! -d "$toolchain/lib/rustlib/$target" ]; then
        if ! command -v micromamba >/dev/null; then
            echo "Skipped the aarch64 check: it needs \`rustup target add $target\`."
            exit 0
        fi
        micromamba create --yes --quiet --prefix "$toolchain" --channel conda-forge --no-deps \
            "rust=$version" "rust-std-$target=$version" "rust-std-$(uname -m)-unknown-linux-gnu=$version"
    fi
    export RUSTC="$toolchain/bin/rustc"
fi
cargo check --quiet --locked --target $target --workspace --exclude gpumem-headers
echo "The workspace type-checks for $target with $(${RUSTC:-rustc} --version)."
