needs_gpu
PYTHONPATH=$BUNDLE/site python3 -X faulthandler "$BUNDLE/python/tma_copy.py"
