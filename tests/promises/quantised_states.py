"""Makes the quantised layers of modules.json, and shows what a layer computes."""

import torch
from as_a_user import DEVICE

IN_FEATURES, OUT_FEATURES = 256, 8


def make_layer(module, expression):
    """An expression may use the module's public names, `wide` and `in_blocks`."""
    torch.manual_seed(0)
    wide = torch.nn.Linear(IN_FEATURES, OUT_FEATURES, device=DEVICE, dtype=torch.bfloat16)
    torch.nn.init.normal_(wide.weight)
    names = {name: getattr(module, name) for name in module.__all__}
    return eval(expression, names | {"wide": wide, "in_blocks": _in_blocks})


def _in_blocks(layer):
    """Only a checkpoint gives an fp8 layer a scale for each block."""
    scale = torch.tensor([[0.004, 0.008]], device=DEVICE)
    layer.load_state_dict({"weight": layer.weight, "weight_scale_inv": scale, "bias": layer.bias})
    return layer


def results_of(layer):
    """Each of the weight's values plus its bias, and then the bias. So no sum is rounded."""
    with torch.no_grad():
        rows = torch.eye(IN_FEATURES + 1, IN_FEATURES, device=DEVICE, dtype=torch.bfloat16)
        return layer(rows).cpu()
