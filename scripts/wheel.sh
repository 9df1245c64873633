#!/bin/bash
# Builds a manylinux_2_28 wheel, by linking against conda-forge's copy of that glibc.
#
#   wheel.sh x86_64|aarch64 OUTPUT_DIR
set -euo pipefail

arch=$1 output=$2 tools= with=()
if [[ $arch != @(x86_64|aarch64) ]]; then
    echo "wheel.sh: there is no wheel for '$arch': choose x86_64 or aarch64" >&2
    exit 2
elif [ "$arch" != "$(uname -m)" ]; then
    tools=$arch-linux-gnu-
    [ "$arch" != aarch64 ] || with=(scripts/aarch64/run.sh with)
fi
for program in micromamba "${tools}gcc"; do
    command -v "$program" >/dev/null || {
        echo "wheel.sh: $program is missing. \`pip wheel .\` makes a wheel for this machine alone." >&2
        exit 1
    }
done
scripts/setup.sh "$TOOLS_DIR" python "glibc-$arch"

glibc=$TOOLS_DIR/glibc-$arch
root=$glibc/$arch-conda-linux-gnu/sysroot
# The compiler's own libgcc_s asks for a newer glibc, but the wheel uses the one that it finds.
cat >"$glibc/cc" <<END
#!/bin/sh
exec ${tools}gcc --sysroot="$root" -isystem "$root/usr/include" -B"$root/usr/lib64" \\
    -L"$root/usr/lib64" -L"$root/lib64" -Wl,--allow-shlib-undefined "\$@"
END
chmod +x "$glibc/cc"
cat >"$glibc/machine.ini" <<END
[binaries]
c = '$glibc/cc'
ar = '${tools}ar'
objcopy = '${tools}objcopy'
strip = '${tools}strip'

[host_machine]
system = 'linux'
cpu_family = '$arch'
cpu = '$arch'
endian = 'little'
END
GPUMEM_BUILD_LINKER=$glibc/cc GPUMEM_BUILD_MACHINE_FILE=$glibc/machine.ini \
    GPUMEM_BUILD_PLATFORM=manylinux_2_28_$arch \
    "${with[@]}" hatchling build --target wheel --directory "$output"
