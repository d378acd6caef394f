#!/bin/bash
# PyTorch's own launcher, started once on each node.
#SBATCH --nodes 2 --ntasks-per-node 1 --cpus-per-task 1 --time 10
export OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun "$TORCH" timed.py "$(dirname "$TORCH")/torchrun" --nnodes 2 --nproc-per-node 1 \
    --rdzv-backend c10d --rdzv-endpoint "$first:29400" --rdzv-id "$SLURM_JOB_ID" train.py
