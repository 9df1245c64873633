# PyTorch's cudaMallocAsync back end on gpumem's pool: the same losses, its speed and its memory.
# timeout: 180
needs_gpu
needs_module torch
python3 "$BUNDLE/pool/training.py"
