#!/bin/sh
# Installs parts of the tool set from PyPI, each only when its list in requirements/ has changed.
#
#   setup.sh TOOLS_DIR PART...
#
# cuda* and nccl become TOOLS_DIR/PART/{include,lib}; nvcc joins cuda13; rmm becomes
# TOOLS_DIR/rmm; aarch64-PART becomes TOOLS_DIR/aarch64/PART, from that architecture's wheels; ucx
# becomes TOOLS_DIR/ucx/VERSION. libfabric, which needs cuda13, is built into TOOLS_DIR/libfabric.
# The other parts that are not on PyPI come from conda-forge into TOOLS_DIR/PART, and the rest go
# into the virtualenv TOOLS_DIR/venv. Several checkouts may share one TOOLS_DIR.
set -eu

lists=$(dirname "$0")/requirements
tools=$1
shift
mkdir -p "$tools/installed"
exec 9>"$tools/lock"
flock 9

pip_install() {
    [ -x "$tools/venv/bin/pip" ] || python3 -m venv "$tools/venv"
    "$tools/venv/bin/pip" install --quiet --disable-pip-version-check "$@"
}

# unpack LIST FOLDER [PIP_OPTIONS]: merges NVIDIA's wheels into a folder laid out like a toolkit.
unpack() {
    rm -rf "$tools/wheels"
    pip_install --no-deps --no-compile --target "$tools/wheels" --requirement "$1" ${3:-}
    mkdir -p "$2"
    for component in "$tools"/wheels/nvidia/*/; do
        cp -Rlf "$component." "$2"
    done
    rm -rf "$tools/wheels"
    for library in "$2"/lib/lib*.so.*; do
        ln -sf "${library##*/}" "${library%.so.*}.so"
    done
}

for part; do
    list=$lists/${part#aarch64-}.txt
    cmp -s "$list" "$tools/installed/$part.txt" && continue
    echo "Installing $part into $tools"
    case $part in
    cuda12 | cuda13 | cuda-newest | nccl) unpack "$list" "$tools/$part" ;;
    aarch64-*)
        unpack "$list" "$tools/aarch64/${part#aarch64-}" \
            "--platform=manylinux2014_aarch64 --platform=manylinux_2_18_aarch64"
        ;;
    nvcc)
        unpack "$list" "$tools/cuda13"
        ln -sfn lib "$tools/cuda13/lib64"
        ;;
    rmm) pip_install --no-deps --upgrade --target "$tools/rmm" --requirement "$list" ;;
    ucx)
        rm -rf "$tools/ucx"
        grep -v '^#' "$list" | while read -r wheel; do
            pip_install --no-deps --no-compile --target "$tools/ucx/${wheel#*==}" "$wheel"
        done
        ;;
    libfabric)
        pip_install --no-deps --upgrade --target "$tools/libfabric/nvml" --requirement "$list"
        "$(dirname "$0")/../tests/mpi/build-libfabric.sh" "$tools/libfabric" "$tools/cuda13" \
            "$tools/libfabric/nvml/nvidia/cu13/include"
        ;;
    openmpi | qemu | glibc-* | old-python | rattler-build)
        micromamba create --yes --quiet --prefix "$tools/$part" --channel conda-forge --file "$list"
        ;;
    *) pip_install --requirement "$list" ;;
    esac
    cp "$list" "$tools/installed/$part.txt"
done
