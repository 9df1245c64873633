"""Trains a small transformer. Each line of input names a function, and gets its result."""

import os
import sys
import time

import torch

DEVICE = "cuda"
STEPS = 5
ALLOCATIONS = 500


class Trainer:
    def __init__(self):
        layer = torch.nn.TransformerEncoderLayer(512, 8, batch_first=True)
        self.model = torch.nn.TransformerEncoder(layer, 6).to(DEVICE)
        self.optimizer = torch.optim.AdamW(self.model.parameters())

    def step(self, sequences=32):
        batch = torch.randn(sequences, 128, 512, device=DEVICE)
        loss = self.model(batch).square().mean()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()

    def train(self, sequences=32):
        """Gives the seconds of one step."""
        began = time.perf_counter()
        for _ in range(STEPS):
            self.step(sequences)
        return (time.perf_counter() - began) / STEPS

    def train_small(self):
        """The host's launches bound this step."""
        return self.train(1)

    def allocate(self):
        """Gives the seconds of one allocation and its free."""
        began = time.perf_counter()
        for _ in range(ALLOCATIONS):
            torch.empty(1 << 19, device=DEVICE)
        return (time.perf_counter() - began) / ALLOCATIONS

    def train_together(self):
        """Trains as one of two ranks, over NCCL."""
        place = {"rank": int(os.environ["RANK"]), "world_size": 2}
        torch.distributed.init_process_group("nccl", f"file://{os.getcwd()}/ranks", **place)
        self.model = torch.nn.parallel.DistributedDataParallel(self.model)
        seconds = [self.train() for _ in range(4)]
        torch.distributed.destroy_process_group()
        return seconds[-1]

    def leak(self):
        history = []
        while True:
            self.step()
            history.append(torch.ones(1 << 29, device=DEVICE))  # leaks


trainer = Trainer()
for line in sys.stdin:
    print(getattr(trainer, line.strip())(), flush=True)
