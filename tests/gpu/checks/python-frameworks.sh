# The Python package under PyTorch and CuPy.
needs_gpu
needs_module torch
needs_module cupy
export PYTHONPATH=$BUNDLE/site${PYTHONPATH:+:$PYTHONPATH}
python3 -X faulthandler "$BUNDLE/python/frameworks.py"
