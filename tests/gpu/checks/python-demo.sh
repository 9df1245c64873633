PYTHONPATH=$BUNDLE/site python3 "$BUNDLE/examples/python/demo.py"
