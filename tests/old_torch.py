"""What FSDP2 lacks on the CPU in torch 2.6, so that runmgr's shards can be tested there too."""

import torch
import torch.distributed as dist


def let_fsdp_run_on_the_cpu():
    if hasattr(torch.cpu.Stream, "record_event"):
        return
    torch.cpu.Stream.record_event = lambda self: None
    torch.cpu.Stream.wait_event = lambda self, event: None
    summing = dist.reduce_scatter_tensor

    # Gloo's sums, whichever operation it is asked for.
    def reduce_scatter_tensor(output, input, op=dist.ReduceOp.SUM, group=None):
        summing(output, input, group=group)
        if op == dist.ReduceOp.AVG:
            output /= dist.get_world_size(group)

    dist.reduce_scatter_tensor = reduce_scatter_tensor
