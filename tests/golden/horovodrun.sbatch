#!/bin/bash
# Written by hvdlaunch VERSION from profile h100-ndr:
# 2 nodes, 16 ranks; on each node 8 GPUs, 96 CPUs, all memory; for the partition's default time
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gres=gpu:8
#SBATCH --cpus-per-task=12
#SBATCH --mem=0
#SBATCH --exclusive
#SBATCH --open-mode=append

# Communication settings. They come first, so that a module or a set-up line can change them.
export NCCL_SOCKET_IFNAME=ib0
export GLOO_SOCKET_IFNAME=ib0
export HOROVOD_GLOO_IFACE=ib0
export OMPI_MCA_btl_tcp_if_include=ib0
export NCCL_NET=IB
export OMPI_MCA_pml=ucx
export OMPI_MCA_btl='^openib,uct'
export CUDA_DEVICE_ORDER=PCI_BUS_ID
export PYTHONUNBUFFERED=1
export HOROVOD_FUSION_THRESHOLD=134217728
export HOROVOD_HIERARCHICAL_ALLREDUCE=0
export OMP_NUM_THREADS=12
export NCCL_DEBUG=WARN

# `run` checks every node, fits this line and the settings above to what it finds there, and prints
# the line that it starts. Whatever you edit by hand is kept. The text below it holds the settings
# as they were at submission, so that later changes to a profile do not reach this job.
exec /opt/hvdlaunch/bin/hvdlaunch run --plan /dev/fd/3 -- \
    horovodrun -np 16 -H "$(scontrol show hostnames | sed 's/$/:8/' | paste -sd,)" --mpi \
    '--binding-args=--bind-to none --map-by slot' --network-interfaces ib0 \
    python train.py --lr 0.1 3<<'HVDLAUNCH_PLAN'
{
 "version": 1,
 "profile": "h100-ndr",
 "settings": {
  "description": "8 H100 SXM with two 400 Gb/s InfiniBand ports, for 100 nodes and more",
  "slurm": {"nodes": 2},
  "node": {"gpus": 8, "gpu_model": "H100", "nvlinks": 18, "cpus": 96, "sockets": 2, "memory": "960G"},
  "network": {"fabric": "infiniband", "gbps": 400.0, "interface": ["ib0", "auto"], "hcas": ["auto"], "rails": 2},
  "launch": {"launcher": "horovodrun", "bind_to": "none", "map_by": "slot"},
  "horovod": {"fusion_threshold_mb": 128.0, "hierarchical_allreduce": true},
  "require": {"horovod": ">=0.28", "nccl": ">=2.18"},
  "env": {"NCCL_DEBUG": "WARN"},
  "targets": {"small": {"efficiency": 90.0, "up_to_gpus": 64}, "large": {"efficiency": 80.0, "up_to_gpus": 128}}
 },
 "explicit": ["launch.launcher", "slurm.nodes"],
 "prepared": true,
 "draft": {
  "launcher": ["horovodrun", "-np", "16", "-H", null, "--mpi", "--binding-args=--bind-to none --map-by slot", "--network-interfaces", "ib0"],
  "env": {"NCCL_SOCKET_IFNAME": "ib0", "GLOO_SOCKET_IFNAME": "ib0", "HOROVOD_GLOO_IFACE": "ib0", "OMPI_MCA_btl_tcp_if_include": "ib0", "NCCL_NET": "IB", "OMPI_MCA_pml": "ucx", "OMPI_MCA_btl": "^openib,uct", "CUDA_DEVICE_ORDER": "PCI_BUS_ID", "PYTHONUNBUFFERED": "1", "HOROVOD_FUSION_THRESHOLD": "134217728", "HOROVOD_HIERARCHICAL_ALLREDUCE": "0", "OMP_NUM_THREADS": "12", "NCCL_DEBUG": "WARN"}
 }
}
HVDLAUNCH_PLAN
