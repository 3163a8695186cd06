"""The GPUs that a rank's process sees. Ray shows it only its own; IPC needs the others too."""

from typing import Any

import ray
from ray._private.accelerators import get_accelerator_manager_for_resource


def visible_gpus() -> dict[str, str]:
    """The variables that make this actor's GPU device 0, followed by Ray's others on its node."""
    own = [str(gpu) for gpu in ray.get_gpu_ids()]
    if not own:
        return {}
    here = ray.get_runtime_context().get_node_id()
    count = next(int(node["Resources"]["GPU"]) for node in ray.nodes() if node["NodeID"] == here)
    # Ray numbers the GPUs that were visible to `ray start`.
    given = ray._private.worker.global_worker.original_visible_accelerator_ids.get("GPU")
    others = [str(gpu) for gpu in (given or range(count))[:count] if str(gpu) not in own]
    manager: Any = get_accelerator_manager_for_resource("GPU")  # CUDA's variable, or ROCm's
    variable = manager.get_visible_accelerator_ids_env_var()
    # Torch's symmetric memory takes ranks with one device number for ranks on one GPU, and refuses
    # them without this. It also turns off multicast (NVLS) there, though not in NCCL.
    return {variable: ",".join(own + others), "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1"}
