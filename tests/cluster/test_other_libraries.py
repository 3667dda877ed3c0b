"""Programs whose ranks are joined by Lightning, the transformers Trainer or mpi4py."""

import re
from pathlib import Path

import pytest

from tests.support.wrapping import witness_env

pytestmark = pytest.mark.full

LIGHTNING = """
import sys
import pytorch_lightning as pl
from pytorch_lightning.demos.boring_classes import BoringModel

trainer = pl.Trainer(
    accelerator="cpu", strategy="ddp", num_nodes=int(sys.argv[1]), devices=int(sys.argv[2]), max_steps=2,
    logger=False, enable_checkpointing=False, enable_progress_bar=False,
)
model = BoringModel()
trainer.fit(model)
weight = model.layer.weight.sum().item()
sys.stdout.write(f"rank {trainer.global_rank} of {trainer.world_size}, {weight}\\n")
"""
TRANSFORMERS = """
import sys
import torch
from transformers import Trainer, TrainingArguments

class Model(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).square().mean()}

arguments = TrainingArguments("out", use_cpu=True, max_steps=2, report_to=[], disable_tqdm=True)
model = Model(4, 1)
Trainer(model, arguments, train_dataset=[{"x": torch.rand(4)} for _ in range(64)]).train()
sys.stdout.write(f"rank {arguments.process_index} of {arguments.world_size}, {model.weight.sum().item()}\\n")
"""
MPI4PY = """
import sys
{before}
def main():
    from mpi4py import MPI
    world = MPI.COMM_WORLD
    sys.stdout.write(f"rank {{world.rank}} of {{world.size}}, {{world.allreduce(world.rank)}}\\n")
main()
"""
HOROVOD = "import horovod.torch as hvd\nhvd.init()\nassert hvd.size() == 2"
DDP = "import torch.distributed as d\nd.init_process_group('gloo')\nassert d.get_world_size() == 2"
TWO_NODES = ("-N2", "--ntasks-per-node=1")


def assert_together(done, size=2):
    """Each rank ends with the same number, which it could only have from the others."""
    assert done.returncode == 0, done.log
    found = sorted(re.findall(r"rank (\d) of (\d), (\S+)", done.log))
    assert found and found == [(str(rank), str(size), found[0][2]) for rank in range(size)], done.log


@pytest.fixture
def submit(cluster):
    def run(python, text, *args):
        Path("train.py").write_text(text)
        return cluster.submit(*args, env=witness_env(python), timeout=240)

    return run


@pytest.mark.parametrize(
    "start",
    ["", "--launcher mpirun", "--launcher torchrun", "-- srun python", "-- mpirun -np 2 python"],
)
@pytest.mark.parametrize("text", [LIGHTNING, TRANSFORMERS], ids=["lightning", "transformers"])
def test_a_trainer_makes_one_job(submit, stack, text, start):
    python = stack("trainers") / "bin" / "python"
    assert_together(submit(python, text, *TWO_NODES, *start.split(), "train.py", 2, 1))


def test_a_trainer_makes_one_job_where_rank_0_is_not_on_the_first_node(submit, stack):
    line = ["srun", "-N1", "-n2", "--relative=1", "python", "train.py"]
    python = stack("trainers") / "bin" / "python"
    assert_together(submit(python, TRANSFORMERS, "-N2", "--ntasks-per-node=2", "--", *line))


@pytest.mark.parametrize(("ranks", "devices"), [(2, 2), (1, 2)])
def test_lightning_without_slurm_takes_our_ranks_or_starts_its_own(cluster, stack, ranks, devices):
    Path("train.py").write_text(LIGHTNING)
    python = stack("trainers") / "bin" / "python"
    done = cluster.hvdlaunch("run", "-np", ranks, python, "train.py", 1, devices, timeout=240)
    done.log = done.stdout + done.stderr
    assert_together(done)


@pytest.mark.parametrize(
    ("before", "start"),
    [
        (HOROVOD, "--controller gloo"),
        (HOROVOD, "-- /gone/mpirun -np 2 python"),
        (HOROVOD, "-- horovodrun --gloo -np 2 -H node1:1,node2:1 python"),
        (DDP, ""),
    ],
    ids=["gloo", "absent mpirun", "horovodrun", "ddp"],
)
def test_mpi4py_has_all_the_ranks(submit, stack, before, start):
    python = stack("mpi4py") / "bin" / "python"
    assert_together(submit(python, MPI4PY.format(before=before), *TWO_NODES, *start.split(), "train.py"))


@pytest.fixture
def beside_gloo(stack):
    """A Python whose Horovod has no MPI. The mpi4py in the program's folder has."""
    Path("mpi4py").symlink_to(next(stack("mpi4py").glob("lib/*/site-packages/mpi4py")))
    return stack("gloo") / "bin" / "python"


def test_the_gloo_fallback_keeps_mpi4pys_ranks_together(submit, beside_gloo):
    text = MPI4PY.format(before=HOROVOD.replace("torch", "tensorflow"))
    done = submit(beside_gloo, text, *TWO_NODES, "train.py")
    assert_together(done)
    assert "using Gloo: Horovod was built without MPI" in done.log


def test_mpi4py_is_refused_where_nothing_can_start_its_mpi(cluster, beside_gloo):
    Path("train.py").write_text(MPI4PY.format(before=""))
    Path("broken").write_text("")
    with cluster.mounted("node1", "broken", "/usr/bin/orterun"):
        done = cluster.hvdlaunch("run", "-np", 2, beside_gloo, "train.py", host="node1")
    assert done.returncode == 125 and "each rank would be a job of its own" in done.stderr, done.stderr
    assert "preflight passed" not in done.stderr and not done.stdout
