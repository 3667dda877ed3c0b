"""Trains with forked data loaders, and leaves with 75 while a thread saves."""

import sys
import threading

import horovod.torch as hvd
import torch
from rank import meet, save, say

hvd.init()
for batch in torch.utils.data.DataLoader(range(4), batch_size=2, num_workers=1):
    say(f"sum {hvd.allreduce(batch, op=hvd.Sum).tolist()} of {hvd.size()}")
meet()
threading.Thread(target=save).start()
sys.exit(75)
