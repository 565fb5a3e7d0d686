"""What the bits of a result depend on, besides the code and the state."""

from collections.abc import Mapping

import numpy as np
import torch


def describe(device: torch.device) -> dict[str, str]:
    if device.type == "cpu":
        name = f"cpu ({torch.backends.cpu.get_cpu_capability()})"
    else:
        get_name = getattr(getattr(torch, device.type, None), "get_device_name", None)
        name = get_name(device) if get_name else device.type
    return {
        "torch": str(torch.__version__),
        "NumPy": np.__version__,
        "device": name,
        "threads": str(torch.get_num_threads()),
    }


def changes(then: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    return [
        f"{key} {then[key]} -> {now[key]}" for key in now if then.get(key, now[key]) != now[key]
    ]
