needs_gpu
needs_module torch
needs_module triton
export PYTHONPATH=$BUNDLE/site${PYTHONPATH:+:$PYTHONPATH} TRITON_CACHE_DIR=$PWD/cache
python3 -X faulthandler "$BUNDLE/python/triton_cubin.py"
