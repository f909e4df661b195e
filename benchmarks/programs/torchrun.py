"""The job of train.py under torchrun. Rank 0 saves each checkpoint itself, and does not sync it."""

import os
from pathlib import Path

import torch
import train_job
from torch import distributed

SAVED = Path("state.pt")


def save(state, loss):
    if rank == 0:
        torch.save(state, "partial.pt")
        os.replace("partial.pt", SAVED)


# The store outlives a restart, and would give the new ranks the addresses of the dead ones.
store, rank, size = next(distributed.rendezvous("env://"))
store = distributed.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
distributed.init_process_group("gloo", store=store, rank=rank, world_size=size)
saved = SAVED if SAVED.exists() else None
train_job.run(".", rank, saved, torch.nn.parallel.DistributedDataParallel, save)
distributed.destroy_process_group()
if rank == 0:
    train_job.report(".")
