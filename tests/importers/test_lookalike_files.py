"""Files that look like something else."""

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from runmgr import CheckpointError
from runmgr.commands.importing import import_run


def test_a_second_model_of_accelerate_is_no_later_checkpoint_of_the_first(tmp_path):
    (source := tmp_path / "saved").mkdir()
    actor, critic = nn.Linear(2, 1), nn.Linear(2, 1)
    save_file(actor.state_dict(), source / "model.safetensors")
    save_file(critic.state_dict(), source / "model_1.safetensors")
    (checkpoint,) = import_run(source, name="two").checkpoints()
    assert torch.equal(checkpoint.load("model")["weight"], actor.weight)
    assert torch.equal(checkpoint.load("model1")["weight"], critic.weight)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_is_named():
    torch.jit.script(nn.Linear(4, 2)).save("policy.pt")
    with pytest.raises(CheckpointError, match="is TorchScript"):
        import_run("policy.pt", name="policy")
