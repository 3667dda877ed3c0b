"""Rank 1 fails before hvd.init(), where rank 0 then keeps a core busy."""

import horovod.torch as hvd
from rank import RANK

if RANK:
    raise FileNotFoundError("no data on this node")
hvd.init()
