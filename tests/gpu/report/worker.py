"""Trains a small transformer. Each line of input names a function, and gets its result."""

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

    def leak(self):
        history = []
        while True:
            self.step()
            history.append(torch.ones(1 << 29, device=DEVICE))  # leaks


trainer = Trainer()
for line in sys.stdin:
    print(getattr(trainer, line.strip())(), flush=True)
