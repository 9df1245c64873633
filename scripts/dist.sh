#!/bin/sh
# Packs the last commit, with every crate that it depends on, into an archive that builds offline.
#
#   dist.sh OUTPUT_DIR
set -eu

mkdir -p "$1"
output=$(realpath "$1")
version=$(cargo pkgid --package gpumem)
name=gpumem-${version##*[@#]}
committed=$(git log -1 --format=%ct)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

git archive --prefix="$name/" HEAD | tar -x -C "$scratch"
cd "$scratch/$name"
cargo vendor --quiet --locked vendor
cat >>.cargo/config.toml <<'END'

[source.crates-io]
replace-with = "vendored"

[source.vendored]
directory = "vendor"
END
tar -C .. -czf "$output/$name.tar.gz" --sort=name --owner=0 --group=0 --mtime="@$committed" "$name"
echo "$output/$name.tar.gz"
