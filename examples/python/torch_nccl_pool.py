"""An all-reduce in a pool that is registered with NCCL: torchrun --nproc-per-node 2 THIS_FILE"""

import os

import gpumem
import torch
import torch.distributed as dist

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("nccl", device_id=device)
backend = dist.group.WORLD._get_backend(device)

pool = gpumem.torch_pool()
with torch.cuda.use_mem_pool(pool):
    tensor = torch.ones(1 << 24, device=device)
backend.register_mem_pool(pool)

dist.all_reduce(tensor)
assert bool((tensor == dist.get_world_size()).all()) and gpumem.stats().live_blocks > 0
print(f"rank {dist.get_rank()}: the sum is right")

backend.deregister_mem_pool(pool)
dist.destroy_process_group()
