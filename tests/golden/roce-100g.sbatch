#!/bin/bash
# Written by hvdlaunch VERSION from profile roce-100g:
# 2 nodes, 16 ranks; on each node 8 GPUs, 64 CPUs, all memory; for the partition's default time
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gres=gpu:8
#SBATCH --cpus-per-task=8
#SBATCH --mem=0
#SBATCH --exclusive
#SBATCH --open-mode=append

# Communication settings. They come first, so that a module or a set-up line can change them.
# Hierarchical allreduce stages data through host memory and can lose to flat NCCL:
# --no-hierarchical-allreduce turns it off, and `hvdlaunch tune` measures both.
export NCCL_NET=IB
export NCCL_IB_ROCE_VERSION_NUM=2
export OMPI_MCA_pml=ucx
export OMPI_MCA_btl='^openib,uct'
export CUDA_DEVICE_ORDER=PCI_BUS_ID
export PYTHONUNBUFFERED=1
export HOROVOD_FUSION_THRESHOLD=67108864
export HOROVOD_HIERARCHICAL_ALLREDUCE=1
export OMP_NUM_THREADS=8
export NCCL_DEBUG=WARN
export NCCL_IB_TIMEOUT=22

# `run` checks every node, fits this line and the settings above to what it finds there, and prints
# the line that it starts. Whatever you edit by hand is kept. The text below it holds the settings
# as they were at submission, so that later changes to a profile do not reach this job.
exec /opt/hvdlaunch/bin/hvdlaunch run --plan /dev/fd/3 -- \
    mpirun -np 16 --bind-to none --map-by slot --tag-output \
    python train.py --lr 0.1 3<<'HVDLAUNCH_PLAN'
{
 "version": 1,
 "profile": "roce-100g",
 "settings": {
  "description": "8 GPUs with 100 GbE RoCE, for up to 32 nodes",
  "slurm": {"nodes": 2},
  "node": {"gpus": 8},
  "scale": {"warn_nodes": 32},
  "network": {"fabric": "roce", "gbps": 100.0, "interface": ["auto"], "hcas": ["auto"]},
  "launch": {"launcher": "mpirun", "bind_to": "none", "map_by": "slot"},
  "horovod": {"fusion_threshold_mb": 64.0, "hierarchical_allreduce": true},
  "require": {"horovod": ">=0.28"},
  "env": {"NCCL_DEBUG": "WARN", "NCCL_IB_TIMEOUT": "22"}
 },
 "explicit": ["slurm.nodes"],
 "prepared": true,
 "draft": {
  "launcher": ["mpirun", "-np", "16", "--bind-to", "none", "--map-by", "slot", "--tag-output"],
  "env": {"NCCL_NET": "IB", "NCCL_IB_ROCE_VERSION_NUM": "2", "OMPI_MCA_pml": "ucx", "OMPI_MCA_btl": "^openib,uct", "CUDA_DEVICE_ORDER": "PCI_BUS_ID", "PYTHONUNBUFFERED": "1", "HOROVOD_FUSION_THRESHOLD": "67108864", "HOROVOD_HIERARCHICAL_ALLREDUCE": "1", "OMP_NUM_THREADS": "8", "NCCL_DEBUG": "WARN", "NCCL_IB_TIMEOUT": "22"}
 }
}
HVDLAUNCH_PLAN
