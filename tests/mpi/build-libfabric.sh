#!/bin/bash
# Builds libfabric's shm provider with CUDA, which no package has, into DIR/lib/libfabric.so.1.
#
#   build-libfabric.sh DIR CUDA_DIR NVML_INCLUDE_DIR
set -euo pipefail

release=trixie version=2.1.0
here=$(realpath "$(dirname "$0")")
target=$(realpath -m "$1") cuda=$(realpath "$2") nvml=$(realpath "$3")

for tool in autoreconf automake libtoolize; do
    command -v $tool >/dev/null || {
        echo "$0: $tool is missing; Debian has it in autoconf, automake or libtool" >&2
        exit 1
    }
done

# edit FILE SED_SCRIPT fails if the script changes nothing.
edit() {
    sed -i.orig "$2" "$1"
    ! cmp -s "$1" "$1.orig"
}

# No edit touches the code that shares memory: they let Open MPI 5 reach that code.
adapt_to_open_mpi() {
    # Open MPI takes only a provider that claims to reach other nodes, even for a job on one.
    edit prov/shm/src/smr_attr.c '/^#define SMR_DOMAIN_CAPS/s/FI_LOCAL_COMM/& | FI_REMOTE_COMM/'
    # Open MPI asks for the key 0 in each registration, so the provider must choose the keys.
    edit prov/util/src/util_mr_map.c '/if (map->mode & FI_MR_PROV_KEY)/d'
    # shm uses IPC only for memory registered with FI_HMEM_DEVICE_ONLY, which Open MPI 5 never
    # passes. libfabric's own query of an address gives that flag.
    local query='ofi_get_hmem_iface(attr->mr_iov->iov_base, NULL, \&mr->flags);'
    edit prov/util/src/util_mr_map.c \
        "s/mr->flags = flags;/if (attr->iface == FI_HMEM_CUDA) $query mr->flags |= flags;/"
}

scratch=$(mktemp -d)
trap '[ $? -eq 0 ] || tail -n 20 "$scratch/log" >&2; rm -rf "$scratch"' EXIT
cd "$scratch"
(
    "$here/debian-source.sh" $release libfabric
    tar xf libfabric_$version.orig.tar.*z --strip-components=1
    adapt_to_open_mpi
    autoreconf --install -I config
    # The tests time nothing, and optimisation would double the build.
    ./configure --enable-only --enable-shm --with-cuda="$cuda" --enable-cuda-dlopen \
        --disable-{static,dependency-tracking} CFLAGS=-O0 CPPFLAGS="-I$nvml"
    make -j"$(nproc)" src/libfabric.la
    install -D --strip src/.libs/libfabric.so.1 "$target/lib/libfabric.so.1"
) >log 2>&1
