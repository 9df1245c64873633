#!/bin/sh
# Runs the demo on the GPU, or on the simulator where there is none.
#
#   run.sh DEMO SIMULATOR_DIR
"$1"
status=$?
[ $status -eq 77 ] || exit $status
echo "Running on the simulator instead."
CUDA_VISIBLE_DEVICES=0 LD_LIBRARY_PATH=$2${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} exec "$1"
