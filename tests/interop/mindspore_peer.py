"""Runs in the environment that has MindSpore, as `mindspore_peer.py FUNCTION FILE`.

FILE holds the arguments as JSON, and then the result.
"""

import json
import sys
from pathlib import Path
from typing import Any

import mindspore
from mindspore import Parameter, Tensor, float32, nn


def adamw(weights: dict[str, Any], gradients: list[dict[str, Any]], rates: list[float], settings: Any) -> Any:
    parameters = [Parameter(Tensor(values, float32), name=name) for name, values in weights.items()]
    # The filter that PanGu's and PengCheng-Mind's trainers use.
    exempt = [parameter for parameter in parameters if "norm" in parameter.name or "bias" in parameter.name]
    decayed = [parameter for parameter in parameters if all(parameter is not other for other in exempt)]
    optimizer = nn.AdamWeightDecay(
        [{"params": decayed, "weight_decay": settings["weight_decay"]}, {"params": exempt, "weight_decay": 0.0}],
        learning_rate=[float(rate) for rate in rates],
        **{key: settings[key] for key in ["beta1", "beta2", "eps"]},
    )
    for step in gradients:
        optimizer(tuple(Tensor(step[parameter.name], float32) for parameter in optimizer.parameters))
    return {parameter.name: parameter.asnumpy().tolist() for parameter in parameters}


def loss_scales(initial: float, factor: int, window: int, overflows: list[bool]) -> list[float]:
    """The scale that each step uses."""
    update = nn.DynamicLossScaleUpdateCell(float(initial), factor, window)
    scale = Parameter(Tensor(initial, float32), name="scale")
    scales = []
    for overflow in overflows:
        scales.append(float(scale.asnumpy()))
        update(scale, Tensor(overflow))
    return scales


if __name__ == "__main__":
    mindspore.set_device("CPU")
    function: Any = {"adamw": adamw, "loss_scales": loss_scales}[sys.argv[1]]
    file = Path(sys.argv[2])
    file.write_text(json.dumps(function(**json.loads(file.read_text()))))
