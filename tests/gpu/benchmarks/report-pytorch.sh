# Reports of a healthy PyTorch job and of one that fills the device, and what tracing costs.
# timeout: 120
needs_gpu
needs_module torch
python3 "$BUNDLE/report/pytorch.py"
