#!/bin/sh
# Runs `meson setup` when the options, or the set of files that meson.build discovers, have changed.
#
#   configure.sh BUILD_DIR OPTION...
set -eu

build=$1
shift
wanted=$(echo "$@" abi/*.txt ./*/meson.build ./*/*/meson.build crates/*/ctest/meson.build \
    bench/*.c ctest/*/*.c ctest/cases/*/*)
if [ ! -f "$build/build.ninja" ]; then
    meson setup "$build" "$@"
elif [ "$wanted" != "$(cat "$build/configured-with" 2>/dev/null)" ]; then
    meson setup --reconfigure "$build" "$@"
fi
echo "$wanted" >"$build/configured-with"
