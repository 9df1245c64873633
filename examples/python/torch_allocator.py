"""Every CUDA tensor of this process comes from gpumem's ncclMemAlloc."""

import gpumem
import torch

# This must come before the first CUDA tensor.
torch.cuda.memory.change_current_allocator(gpumem.torch_allocator())

model = torch.nn.Linear(1024, 1024, device="cuda")
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
inputs = torch.randn(256, 1024, device="cuda")
losses = []
for _ in range(10):
    optimizer.zero_grad()
    loss = model(inputs).square().mean()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

stats = gpumem.stats()
assert losses[-1] < losses[0] and stats.live_blocks > 0
print(f"gpumem served {stats.hits + stats.misses} tensors, {stats.hits} from its cache")
