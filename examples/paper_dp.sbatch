#!/bin/bash
# The paper's main experiment on 32 GPUs. It resumes after a time limit, a preemption or a lost node.
#
#   sbatch examples/paper_dp.sbatch data=data/cv_en init_from=runs/ls100 out=runs/dp_dim
#
# Options before the script's name, such as --partition, take the place of those below.
#SBATCH --job-name=dp_dim
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
# Ten minutes before the limit. That must be time for a round, its scoring and a checkpoint.
#SBATCH --signal=USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append

# So that a preempted job lasts until the run has saved.
trap : TERM

srun fl-jax run paper/dp_dim "$@"
status=$?

# Slurm itself requeues a job that it preempts, but not one that has run out of time.
if [ "$status" -eq $((128 + $(kill -l USR1))) ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
