"""Which of this process's variables Slurm's commands, and a new job, may see."""

import os

# From the user's profile, these would hide jobs, ask another cluster or change the answer's form.
_FILTERS = ("SQUEUE_", "SCANCEL_", "SCONTROL_", "SLURM_CLUSTERS", "SLURM_TIME_FORMAT")
# The options that make a job come back, and `submit` return, are ours alone.
_OUR_OPTIONS = {"SBATCH_ARRAY_INX", "SBATCH_ERROR", "SBATCH_NO_REQUEUE", "SBATCH_WAIT"}
GPU_OPTIONS = {
    "SBATCH_GRES": "gres",
    "SBATCH_GPUS": "gpus",
    "SBATCH_GPUS_PER_NODE": "gpus-per-node",
    "SBATCH_GPUS_PER_TASK": "gpus-per-task",
}

# What describes the job or the rank that this process is part of. Slurm hands all of it on, and
# overwrites only what the new job has a value for.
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
    """For squeue, scontrol and scancel."""
    return {name: value for name, value in os.environ.items() if not name.startswith(_FILTERS)}


def for_sbatch() -> dict[str, str]:
    """Other SBATCH_ variables stay, as defaults. Those for GPUs are in the script already."""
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
