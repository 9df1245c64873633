#!/bin/sh
# Installs parts of the tool set from PyPI, each only when its list in requirements/ has changed.
#
#   setup.sh TOOLS_DIR PART...
#
# cuda12, cuda13 and nccl become TOOLS_DIR/PART/{include,lib}; nvcc joins cuda13; rmm becomes
# TOOLS_DIR/rmm. Any other part goes into the virtualenv TOOLS_DIR/venv. Several checkouts may share
# one TOOLS_DIR.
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

# unpack LIST FOLDER: merges NVIDIA's wheels into one folder that is laid out like a toolkit.
unpack() {
    rm -rf "$tools/wheels"
    pip_install --no-deps --no-compile --target "$tools/wheels" --requirement "$1"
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
    list=$lists/$part.txt
    cmp -s "$list" "$tools/installed/$part.txt" && continue
    echo "Installing $part into $tools"
    case $part in
    cuda12 | cuda13 | nccl) unpack "$list" "$tools/$part" ;;
    nvcc)
        unpack "$list" "$tools/cuda13"
        ln -sfn lib "$tools/cuda13/lib64"
        ;;
    rmm) pip_install --no-deps --upgrade --target "$tools/rmm" --requirement "$list" ;;
    *) pip_install --requirement "$list" ;;
    esac
    cp "$list" "$tools/installed/$part.txt"
done
