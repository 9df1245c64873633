#!/bin/sh
# Runs an aarch64 program of the C suite under the qemu that suits it.
#
# Only qemu 7 and older can give a program pages of 64 KiB, but their time and memory grow with its
# address space. So a newer one runs the cases that reserve terabytes, simulate many devices or
# start many processes. A case's own processes inherit the choice.

case $* in
*/cases-triton* | */cases-query\ a_host_address_that_the_driver_takes_over* | \
    */cases-mpl\ ids_* | */cases-mpich\ *17th_device* | \
    */cases-faults* | */cases-load* | */cases-native*)
    unset QEMU_PAGESIZE
    ;;
esac
[ -z "${QEMU_PAGESIZE:-}" ] || exec qemu-aarch64 "$@"
exec "$TOOLS_DIR/qemu/bin/qemu-execve-aarch64" "$@"
