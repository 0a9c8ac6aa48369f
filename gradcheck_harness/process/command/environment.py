"""The variables that a checked program's processes get. Imports no torch."""

UNLESS_SET = {
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    "NVTE_ALLOW_NONDETERMINISTIC_ALGO": "0",
    "PYTHONHASHSEED": "0",
    "PYTHONUNBUFFERED": "1",
    "TORCHINDUCTOR_DETERMINISTIC": "1",
    "WANDB_MODE": "disabled",
}
"""Defaults that make runs repeatable, and keep them from logging to a server."""
_ONE_GPU_FOR_RANKS = {
    "NCCL_SOCKET_IFNAME": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_GRAPH_REGISTER": "0",
}


def on_shared_gpu(rank: int, gpu: int) -> dict[str, str]:
    """Return the variables for a rank that shares its GPU.

    NCCL allows that only if the ranks appear to be on different hosts.
    """
    return _ONE_GPU_FOR_RANKS | {"LOCAL_RANK": str(gpu), "NCCL_HOSTID": f"gradcheck-rank-{rank}"}
