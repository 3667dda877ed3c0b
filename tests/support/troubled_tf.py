"""As troubled.py, with TensorFlow: `eager` or `graph` steps, in which rank 1 does what the next word says."""

import sys
import time

import horovod.tensorflow as hvd
import tensorflow as tf

MODE, TROUBLE = sys.argv[1:]


def load_batch(step):
    if hvd.rank() == 1 and TROUBLE == "straggle":
        time.sleep(1)
    if hvd.rank() == 1 and TROUBLE == "sleep" and step == 3:
        time.sleep(3600)
    end = time.monotonic() + 14
    while hvd.rank() == 1 and TROUBLE == "evaluate" and step == 3 and time.monotonic() < end:
        evaluate(tf.ones(4))
        time.sleep(0.5)


@tf.function
def evaluate(batch):
    return batch * 2


def train(batch):
    return hvd.allreduce(batch, op=hvd.Sum)


hvd.init()
train_step = tf.function(train) if MODE == "graph" else train
for step in range(15):
    load_batch(step)
    assert train_step(tf.ones(4))[0] == 2
