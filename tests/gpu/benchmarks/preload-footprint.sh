# PyTorch fills as much of the device, and holds as little of it, as under stock.
# timeout: 90
needs_gpu
needs_module torch
needs_module pynvml
python3 "$BUNDLE/preload/footprint.py"
