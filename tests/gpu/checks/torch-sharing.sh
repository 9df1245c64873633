# PyTorch shares tensors from a pool on ncclMemAlloc by its own calls.
needs_gpu
needs_module torch
export PYTHONPATH=$BUNDLE/site${PYTHONPATH:+:$PYTHONPATH}
gpumem run -- python3 -X faulthandler "$BUNDLE/python/tensor_sharing.py"
