"""Trains a small network on CPUs with DistributedDataParallel, on different data in each rank."""
import os

import torch
import torch.distributed as dist


def train_step(model, optimizer):
    inputs = torch.randn(1024, 256)
    loss = (model(inputs) - inputs[:, :1]).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
layers = [torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 1)]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(400):
    train_step(model, optimizer)

# The ranks have the same weights only if they have shared their gradients.
weights = layers[0].weight.detach()
others = [torch.empty_like(weights) for _ in range(dist.get_world_size())]
dist.all_gather(others, weights)
assert all(torch.equal(weights, other) for other in others)
print(f"trained as {dist.get_rank()} of {dist.get_world_size()} on {os.uname().nodename}")
dist.destroy_process_group()
