"""Healthy NumPy, pandas and PyTorch jobs, and one with a planted fault: analysis.py NAME SECONDS."""

import math
import sys
import time

import numpy as np

random = np.random.default_rng(1)


def numpy_job():
    matrix = random.random((700, 700))
    signal = random.random(1 << 20)

    def solve():
        return np.linalg.solve(matrix @ matrix.T + np.eye(700), matrix)

    def smooth():
        return np.fft.irfft(np.fft.rfft(signal) * 0.5)

    def rank():
        return np.argsort(np.sin(signal))

    return [solve, smooth, rank]


def pandas_job():
    import pandas as pd

    rows = 1_000_000
    sales = pd.DataFrame({"shop": random.integers(0, 5000, rows), "price": random.random(rows)})
    shops = pd.DataFrame({"shop": np.arange(5000), "region": random.integers(0, 20, 5000)})

    def join():
        return sales.merge(shops, on="shop").groupby("region")["price"].agg(["mean", "median"])

    def order():
        return sales.sort_values("price")

    def smooth():
        return sales["price"].rolling(50).std()

    return [join, order, smooth]


def pytorch_job():
    import torch
    from torch import nn

    model = nn.Sequential(
        nn.Conv2d(3, 32, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(32 * 15 * 15, 10)
    )
    optimiser = torch.optim.SGD(model.parameters(), lr=0.01)
    images = torch.rand(128, 3, 32, 32)
    labels = torch.randint(10, (128,))

    def train():
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimiser.step()

    return [train]


def python_loop_job():
    points = random.random((500, 2)).tolist()

    def pairwise_distances():
        """The fault: this loops in Python over what NumPy could do at once."""
        total = 0.0
        for x, y in points:
            for u, v in points:
                total += math.sqrt((x - u) * (x - u) + (y - v) * (y - v))
        return total

    return [pairwise_distances]


def main():
    jobs = {
        "numpy": numpy_job,
        "pandas": pandas_job,
        "pytorch": pytorch_job,
        "python-loop": python_loop_job,
    }
    steps = jobs[sys.argv[1]]()
    end = time.monotonic() + float(sys.argv[2])
    while time.monotonic() < end:
        for step in steps:
            step()


main()
