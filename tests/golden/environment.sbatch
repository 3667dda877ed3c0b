#!/bin/bash
# Written by hvdlaunch VERSION from profile h100-ndr:
# 1 node, 2 ranks; on each node 2 GPUs, 24 CPUs, 240 GiB memory; for 1 hour 30 minutes
#SBATCH --job-name=train
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=2
#SBATCH --gres=gpu:2
#SBATCH --cpus-per-task=12
#SBATCH --mem=240G
#SBATCH --time=01:30:00
#SBATCH --open-mode=append

# Communication settings. They come first, so that a module or a set-up line can change them.
export NCCL_SOCKET_IFNAME=ib0
export GLOO_SOCKET_IFNAME=ib0
export HOROVOD_GLOO_IFACE=ib0
export OMPI_MCA_btl_tcp_if_include=ib0
export OMPI_MCA_pml=ob1
export OMPI_MCA_btl=self,vader,tcp
export CUDA_DEVICE_ORDER=PCI_BUS_ID
export PYTHONUNBUFFERED=1
export HOROVOD_FUSION_THRESHOLD=134217728
export HOROVOD_HIERARCHICAL_ALLREDUCE=0
export OMP_NUM_THREADS=12
export NCCL_DEBUG=WARN

# HF_TOKEN looks like a secret, so it comes from the environment that sbatch is given.
[ -n "${HF_TOKEN+set}" ] || {
    echo 'hvdlaunch: error: HF_TOKEN is not set, and this script holds no secret' >&2
    echo '  fix: export HF_TOKEN before sbatch, and let --export pass it on' >&2; exit 125; }
{ given_HF_TOKEN="$HF_TOKEN"; } 2>/dev/null # or bash -x would print it

# The training environment.
# shellcheck disable=SC2317,SC2329
stop() { printf 'hvdlaunch: error: %s: %s\n  fix: %s\n' "$(uname -n)" "$1" "$2" >&2; exit 125; }
# A batch shell is no login shell, and may not have `module` yet.
for init in "${LMOD_PKG:-}/init/bash" "${MODULESHOME:-}/init/bash" /etc/profile.d/{lmod,modules}.sh /etc/profile; do
    # shellcheck source=/dev/null
    if ! type module >/dev/null 2>&1 && [ -r "$init" ]; then source "$init"; fi
done
module load cuda/12.4 || stop 'module load cuda/12.4 failed' "see \`module avail\`, then correct --load or modules"
activate() {
    if type -P "${CONDA_EXE:-conda}" >/dev/null; then
        eval "$(command "${CONDA_EXE:-conda}" shell.bash hook)" && conda activate "$1"
    elif type -P micromamba >/dev/null; then
        eval "$(command micromamba shell hook --shell bash)" && micromamba activate "$1"
    else
        [ -d "$1/conda-meta" ] && export CONDA_PREFIX="$1" PATH="$1/bin:$PATH"
    fi
}
activate train || stop 'conda cannot activate train' 'give its path, or --load the conda module'
# shellcheck source=/dev/null
source '/opt/my env/bin/activate' || stop '/opt/my env is not a virtual environment' 'correct --venv or venv'
{
ulimit -c 0
} || stop 'set-up line 1 failed' 'correct --setup or setup'
export DATA="/data/\$USER's"
{ export HF_TOKEN="$given_HF_TOKEN"; } 2>/dev/null

# `run` checks every node, fits this line and the settings above to what it finds there, and prints
# the line that it starts. Whatever you edit by hand is kept. The text below it holds the settings
# as they were at submission, so that later changes to a profile do not reach this job.
exec /opt/hvdlaunch/bin/hvdlaunch run --plan /dev/fd/3 -- \
    mpirun -np 2 --bind-to none --map-by slot --tag-output \
    python train.py --lr 0.1 3<<'HVDLAUNCH_PLAN'
{
 "version": 1,
 "profile": "h100-ndr",
 "settings": {
  "description": "8 H100 SXM with two 400 Gb/s InfiniBand ports, for 100 nodes and more",
  "slurm": {"ntasks": 2, "time": "01:30:00"},
  "node": {"gpus": 8, "gpu_model": "H100", "nvlinks": 18, "cpus": 96, "sockets": 2, "memory": "960G"},
  "network": {"fabric": "infiniband", "gbps": 400.0, "interface": ["ib0", "auto"], "hcas": ["auto"], "rails": 2},
  "launch": {"launcher": "mpirun", "bind_to": "none", "map_by": "slot"},
  "horovod": {"fusion_threshold_mb": 128.0, "hierarchical_allreduce": true},
  "require": {"horovod": ">=0.28", "nccl": ">=2.18"},
  "modules": ["cuda/12.4"],
  "conda": "train",
  "venv": "/opt/my env",
  "setup": ["ulimit -c 0"],
  "env": {"NCCL_DEBUG": "WARN", "DATA": "/data/$USER's"},
  "node_setup": ["cp data.tar /nvme"],
  "node_teardown": ["rm /nvme/data.tar"],
  "targets": {"small": {"efficiency": 90.0, "up_to_gpus": 64}, "large": {"efficiency": 80.0, "up_to_gpus": 128}}
 },
 "explicit": ["slurm.ntasks", "slurm.time", "modules", "conda", "venv", "setup", "env.DATA", "env.HF_TOKEN", "node_setup", "node_teardown"],
 "prepared": true,
 "draft": {
  "launcher": ["mpirun", "-np", "2", "--bind-to", "none", "--map-by", "slot", "--tag-output"],
  "env": {"NCCL_SOCKET_IFNAME": "ib0", "GLOO_SOCKET_IFNAME": "ib0", "HOROVOD_GLOO_IFACE": "ib0", "OMPI_MCA_btl_tcp_if_include": "ib0", "OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,vader,tcp", "CUDA_DEVICE_ORDER": "PCI_BUS_ID", "PYTHONUNBUFFERED": "1", "HOROVOD_FUSION_THRESHOLD": "134217728", "HOROVOD_HIERARCHICAL_ALLREDUCE": "0", "OMP_NUM_THREADS": "12", "NCCL_DEBUG": "WARN"}
 }
}
HVDLAUNCH_PLAN
