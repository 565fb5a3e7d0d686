"""Which of this process's variables Slurm's commands, and a new job, may see."""

import os

# If the user's profile sets these, they hide jobs, ask another cluster or change the output.
_FILTERS = ("SQUEUE_", "SINFO_", "SCANCEL_", "SCONTROL_", "SLURM_CLUSTERS", "SLURM_TIME_FORMAT")
# These would change the job's array or log, keep it from being requeued, or make `submit` block.
_OUR_OPTIONS = {"SBATCH_ARRAY_INX", "SBATCH_ERROR", "SBATCH_NO_REQUEUE", "SBATCH_WAIT"}
GPU_OPTIONS = {
    "SBATCH_GRES": "gres",
    "SBATCH_GPUS": "gpus",
    "SBATCH_GPUS_PER_NODE": "gpus-per-node",
    "SBATCH_GPUS_PER_TASK": "gpus-per-task",
}

# These describe the job or rank that this process belongs to. Slurm would pass them all on to the
# new job, and overwrite only those for which that job has a value.
_OF_A_JOB = (
    *("SLURM_", "SLURMD_", "SRUN_", "SBATCH_MEM_BIND", "PMI_", "PMIX_"),
    *("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK"),
)
_OF_THE_SITE = {"SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS", "SLURM_MPI_TYPE"}
_OF_A_RANK = {
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK"),
    *("MASTER_ADDR", "MASTER_PORT", "RUNMGR_STORE"),
}


def for_questions() -> dict[str, str]:
    """The environment for squeue, scontrol and scancel."""
    return {name: value for name, value in os.environ.items() if not name.startswith(_FILTERS)}


def for_sbatch() -> dict[str, str]:
    """The environment for sbatch.

    Most SBATCH_ variables stay, and act as defaults. Those for GPUs are left out, because the
    script already has them as options.
    """
    is_in_job = "SLURM_JOB_ID" in os.environ
    is_in_rank = is_in_job or "RANK" in os.environ or "RUNMGR_STORE" in os.environ

    def is_left_out(name: str) -> bool:
        return (
            name in _OUR_OPTIONS
            or name in GPU_OPTIONS
            or (is_in_job and name.startswith(_OF_A_JOB) and name not in _OF_THE_SITE)
            or (is_in_rank and (name in _OF_A_RANK or name.startswith("TORCHELASTIC_")))
        )

    return {name: value for name, value in os.environ.items() if not is_left_out(name)}
