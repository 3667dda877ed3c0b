"""Launches that cannot work, each beside lookalikes that do."""

from pathlib import Path

import pytest

from hvdlaunch.scripts.lint.run import lint
from tests.support.wrapping import source

ONE, TWO = "-N 2 --ntasks-per-node 1", "-N 2 --ntasks-per-node 2"
TORCHRUN = "torchrun --nnodes 2 --nproc_per_node 2"
MEETS = f"{TORCHRUN} --rdzv_backend c10d --rdzv_endpoint a:1"
STAGES = "case $1 in\n prep|other) python a.py;;\n tr*) torchrun a.py;;\nesac"
FIRST_NODE = 'if [ "$SLURM_NODEID" = 0 ]; then mpirun -np 2 python a.py; fi'
ACCELERATE = "accelerate launch --num_machines 2 --num_processes 4"
EN, EM, MINUS, NO_BREAK = "\u2013", "\u2014", "\u2212", "\u00a0"

# By rule: the #SBATCH options and the body, then what helper.sh holds.
FAULTS = {
    "missing-srun": [
        (ONE, "torchrun --nnodes=$SLURM_NNODES a.py"),
        (ONE, "srun mkdir a; python -u -m torch.distributed.launch --nnodes 2:4 a.py"),
        (ONE, f'L="{ACCELERATE}"\n$L a.py'),
        (ONE, "deepspeed --num_nodes 2 a.py"),
        (ONE, f"{TORCHRUN} a.py --tensor-model-parallel-size 2; sbatch next"),
        (ONE, "deepspeed --no_ssh --num_nodes=2 --node_rank 0 a.py"),
        (ONE, "bash helper.sh", f"{TORCHRUN} a.py"),
    ],
    "repeated-launcher": [
        ("-N 2 -n 4", f"srun {TORCHRUN} a.py"),
        (ONE, f"srun -n 8 --overcommit {ACCELERATE} a.py"),
        (TWO, "srun python -m torch.distributed.run --nnodes $SLURM_NNODES a.py"),
        ("-N 1 -n 4", "srun deepspeed a.py"),
        (ONE, "srun mpiexec python a.py"),
        (TWO, "srun horovodrun -np 4 python a.py"),
        (TWO, f"mpirun -np 4 {TORCHRUN} a.py"),
        (TWO, f"srun apptainer exec --nv a.sif {TORCHRUN} a.py"),
        (TWO, f"C='cd a && {TORCHRUN} --node_rank $SLURM_PROCID a.py'\nsrun bash -c \"$C\""),
        (TWO, f"srun bash <<E\n{TORCHRUN} a.py\nE"),
        (TWO, "srun bash helper.sh", f"echo $SLURM_PROCID\nexec {TORCHRUN} a.py"),
        (TWO, "source ./helper.sh", f"srun {TORCHRUN} a.py"),
        (TWO, "srun bash helper.sh", FIRST_NODE),
        (TWO, "srun bash helper.sh train", STAGES),
        (TWO, "srun bash helper.sh $1", STAGES),
        (TWO, "srun bash helper.sh a", '[ "$1" = b ] || torchrun a.py'),
        (TWO, "srun bash helper.sh a", 'if [ "$1" = b ]; then :; else torchrun a.py; fi'),
        (TWO, "srun torchrun a.py --help"),
        (TWO, "export SRUN_CPUS_PER_TASK=2; echo SLURM_NTASKS=1; srun mpirun python a.py"),
        (TWO, "unset SLURM_NTASKS; srun -N2 -n4 mpirun python a.py"),
        (TWO, "(exit 1); exit | cat; exec >log 2>&1; exec {fd}>lock\nsrun mpirun python a.py"),
    ],
    "no-rendezvous": [
        (ONE, f"srun {TORCHRUN} a.py"),
        (ONE, f"timeout 25 srun {TORCHRUN} --master_addr=localhost a.py"),
        (ONE, f"srun {TORCHRUN} --rdzv_endpoint a:1 a.py"),
        (ONE, f"srun {TORCHRUN} --master_addr a --node_rank 0 a.py"),
        (ONE, f"srun bash -c '{TORCHRUN} --node_rank $SLURM_NODEID a.py'"),
        (ONE, "srun ./helper.sh", "python -m torch.distributed.launch --nnodes 2 a.py"),
    ],
    "early-rank": [
        (ONE, f"srun {TORCHRUN} --node_rank=$SLURM_NODEID a.py"),
        (ONE, f'srun bash -c "{TORCHRUN} --node-rank ${{SLURM_PROCID:-0}} a.py"'),
        (ONE, f"export R=$SLURM_PROCID\nsrun bash -c '{ACCELERATE} --machine_rank $R a.py'"),
        (ONE, f"srun bash <<E\n{TORCHRUN} --node_rank $SLURM_NODEID a.py\nE"),
        (ONE, "export R=$SLURM_NODEID\nsrun ./helper.sh", f'{TORCHRUN} --node_rank "$R" a.py'),
        (ONE, "A=(--node_rank $SLURM_NODEID)\nsrun deepspeed --no_ssh --num_nodes 2 \"${A[@]}\" a.py"),
        (TWO, "srun python a.py --local_rank $SLURM_LOCALID"),
    ],
    "np-mismatch": [
        ("-N 2", "mpirun -np 4 python a.py"),
        (TWO, "mpirun -np 8 -H a:2,b:2 python a.py"),
        (ONE, "srun torchrun --nnodes 4 a.py"),
        (ONE, "torchrun --standalone --nproc_per_node 4 a.py"),
        ("-N 4", "module load pytorch\npython train.py"),
    ],
    "bad-directive": [
        (option, "srun a")
        for option in ("--share", "--mem_bind=local", "--checkpoint 5", "--cpu-bind=cores", "-n four",
                       "-c 2.5", "--ntasks-per-node=", "-N <nodes>", "--time=HH:MM", "--mem=MEM")
    ],
    "typographic-dash": [
        ("-N 1", f"mpirun {EN}np 2 a"),
        ("-N 1", f"srun -{EN}label a"),
        ("-N 1", f"torchrun {EM}standalone a.py"),
        ("-N 1", f"deepspeed {MINUS}{MINUS}num_gpus 2 a.py"),
        ("-N 1", f"srun --cpu{EN}bind=none a"),
        ("-N 1", f'OPTIONS="{EN}n 1"\nsrun $OPTIONS a'),
        ("-N 1", f"python a.py \\\n  {EN}lr 1"),
    ],
    "typographic-quote": [
        ("-p \u201cgpu\u201d", "srun a"),
        ("-N 1", "srun bash -c \u2018python a.py\u2019"),
        ("-N 1", "srun python a.py --name=\u201ca b\u201d"),
    ],
    "no-break-space": [(f"-J a{NO_BREAK}-N1", "srun a"), ("-N 1", f"srun{NO_BREAK}python a.py")],
    "broken-continuation": [
        ("-N 1", "srun a \\# why\n  --b"),
        ("-N 1", "srun a \\   # it's why\n  b"),
        ("-N 1", "cp a \\ # why\n  b"),
        ("-N 1", "srun a \\\n  # --b \\\n  --c"),
        ("-N 1", "srun a \\\n\n  --c"),
    ],
}  # fmt: skip
SOUND = [
    (ONE, f"srun {MEETS} a.py"),
    ("-N 2", f"srun {MEETS} a.py"),
    (TWO, f"srun --ntasks-per-node=1 {MEETS} a.py"),
    (TWO, f"srun -n 2 {MEETS} a.py"),
    (ONE, f"srun {TORCHRUN} $MORE a.py"),
    (ONE, f"export PET_RDZV_BACKEND=c10d; srun {TORCHRUN} a.py"),
    (ONE, "srun ./helper.sh", f"export PET_NODE_RANK=$SLURM_NODEID\n{TORCHRUN} --master_addr a a.py"),
    (TWO, "srun mpirun --version; srun mpiexec -V; srun torchrun --help; srun horovodrun --check-build"),
    (TWO, "srun deepspeed -h; srun accelerate launch --multi_gpu --help; srun bash -c 'mpirun --version'"),
    (TWO, f"srun python a.py\nexit $?\nsrun {TORCHRUN} a.py\nmpirun {EN}np 2 a"),
    (TWO, f"exec srun python a.py >log 2>&1\nsrun {TORCHRUN} a.py"),
    (TWO, "srun ./helper.sh", "exec python a.py\nmpirun a"),
    (TWO, f"export SLURM_NTASKS=2 SLURM_NTASKS_PER_NODE=1\nsrun {MEETS} a.py"),
    (TWO, f"unset SLURM_NTASKS SLURM_NTASKS_PER_NODE\nsrun {MEETS} a.py"),
    (TWO, f"env -u SLURM_NTASKS srun {MEETS} a.py"),
    (TWO, f"SLURM_NTASKS=2 srun {MEETS} a.py"),
    (TWO, f". ./helper.sh; srun {MEETS} a.py", "export SLURM_NTASKS=2"),
    (ONE, "srun bash helper.sh", FIRST_NODE),
    (TWO, "srun bash helper.sh prep", STAGES),
    (TWO, "srun ./helper.sh prep", 'M=$1\nif [ "$M" = train ]; then torchrun a.py; fi'),
    (TWO, "srun ./helper.sh prep", "[[ $1 == train ]] && torchrun a.py"),
    (TWO, "srun torchrun --nnodes 4 --rdzv_backend c10d a.py"),
    (TWO, "srun -N1 -n1 mpirun python a.py"),
    (TWO, "srun python a.py --launcher torchrun"),
    (TWO, "srun ./helper.sh", f'if [ "$SLURM_LOCALID" = 0 ]; then {TORCHRUN} a.py; fi'),
    (TWO, "srun ./helper.sh", f"[ $SLURM_LOCALID -gt 0 ] && exit\n{TORCHRUN} a.py"),
    (TWO, "srun bash -c 'torchrun --master_port $((29500 + SLURM_LOCALID)) a.py'"),
    (ONE, f"srun -N1 -n1 -w $B {TORCHRUN} --node_rank 1 a.py &\n{TORCHRUN} --node_rank 0 a.py"),
    (ONE, f"ssh $B ./other &\n{TORCHRUN} a.py"),
    (ONE, f"f() {{ {TORCHRUN} --node_rank $SLURM_NODEID a.py; }}; export -f f; srun bash -c f"),
    ("-N 1", f"{TORCHRUN} --node_rank $1 a.py"),
    (ONE, "torchrun --nnodes $1 a.py"),
    (ONE, "deepspeed --hostfile hosts --num_nodes 2 a.py"),
    (ONE, "accelerate launch --config_file a.yaml a.py"),
    (ONE, f"srun bash -c '{TORCHRUN} --master_addr a --node_rank $SLURM_NODEID a.py'"),
    (ONE, f'L="{ACCELERATE} --machine_rank \\$SLURM_PROCID"\nsrun bash -c "$L a.py"'),
    (ONE, f"srun bash <<'E'\n{TORCHRUN} --master_addr a --node_rank $SLURM_NODEID a.py\nE"),
    (ONE, f"R=$SLURM_NODEID\nsrun bash -c 'R=$SLURM_NODEID; {TORCHRUN} --master_addr a --node_rank $R a.py'"),
    (ONE, f"srun {TORCHRUN} --rdzv_backend c10d --node_rank $SLURM_NODEID a.py"),
    ("-N 2 --exclusive", "mpirun -np 8 python a.py"),
    ("-N 2", "mpirun -np 128 python a.py"),
    ("-N 2 -c 2", "mpirun --oversubscribe -np 4 python a.py"),
    ("-N 2 -c 2", "module load mpich; mpirun -np 4 python a.py"),
    (TWO, "export OMPI_MCA_rmaps_base_oversubscribe=1; mpirun -np 8 python a.py"),
    (TWO, "mpirun --map-by :OVERSUBSCRIBE -np 8 -H a:2,b:2 python a.py"),
    ("-N 4", "python workflow.py"),
    ("-N 4 --gpus-per-node 4", "ray start --head; python train.py"),
    ("-n 1", "horovodrun -np 1 -H $HOSTS python a.py"),
    ("-t 5", "horovodrun -np 2 -H $HOSTS python a.py"),
    ("-n 4", "horovodrun -np 4 -H $(hostname):4 python a.py"),
    ("-N 2-4 -t 1-0 --mem=0 --tasks 4 --image=a", "srun a"),
    ("-N 1k -t UNLIMITED --mem 4gb", "srun a"),
    (
        f"-J a{EN}b # {EN}n \u201ca\u201d",
        f"srun python a.py '{EN}x' \"\u201ca\u201d\" 1{EN}2 {EN}\necho {EN}n",
    ),
    ("-N 1", "srun a 'b \\ # c' # d \\ \nsrun e\\ #f \\\n\nsrun g"),
]


def rules(options, body, helper=None):
    if helper:
        Path("helper.sh").write_text(f"#!/bin/bash\n{helper}\n")
    text = f"#!/bin/bash\n#SBATCH {options}\nexport NCCL_SOCKET_IFNAME=ib0\n{body}\n"
    return {problem.rule for problem in lint(source(text))}


@pytest.mark.parametrize(("rule", "case"), [(rule, case) for rule in FAULTS for case in FAULTS[rule]])
def test_each_fault_is_found_alone(rule, case):
    assert rules(*case) == {rule}


@pytest.mark.parametrize("case", SOUND)
def test_lookalikes_that_work_have_no_finding(case):
    assert rules(*case) == set()


@pytest.mark.parametrize(
    ("before", "sure"),
    [
        ("cd a || exit", True),
        ("if [ ! -d a ]; then exit 1; fi", True),
        ("[ -e done ] && exit 0", False),
        ("if true; then python a.py; exit; fi", False),
        ("[ $1 ] && exec python a.py", False),
    ],
)
def test_a_fault_is_not_sure_where_the_script_may_end_well_before_it(before, sure):
    (problem,) = lint(source(f"#!/bin/bash\n#SBATCH -N1 -n2\n{before}\nsrun mpirun ./a\n"))
    assert (problem.rule, problem.sure) == ("repeated-launcher", sure)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_dash_in_a_directive_is_named_in_either_encoding(encoding):
    text = f"#!/bin/bash\n#SBATCH {EN}nodes=2\nsrun a\n".encode(encoding)
    assert ("typographic-dash", 2) in {(each.rule, each.line) for each in lint(source(text))}
