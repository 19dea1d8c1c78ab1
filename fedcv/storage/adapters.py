"""Low-rank adapters in checkpoints and sites' state, under peft's names. A stored model has them merged."""

from collections.abc import Mapping

from torch import Tensor

ADAPTER = "federated"
"""Its scale is 1, so a layer's weight is W + BA."""
_W, _A, _B = ".base_layer.weight", f".lora_A.{ADAPTER}.weight", f".lora_B.{ADAPTER}.weight"


def has_adapters(tensors: Mapping[str, Tensor]) -> bool:
    return any(name.endswith(_B) for name in tensors)


def merged(own: Mapping[str, Tensor], weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A client's own tensors, for the stored model. ``weights`` are the global ones that it trained beside."""
    found = dict(own)
    for layer in (name.removesuffix(_B) for name in weights if name.endswith(_B)):
        if found.keys() & (names := [layer + part for part in (_W, _A, _B)]):
            w, a, b = (found.pop(name, weights[name]).cpu() for name in names)
            found[f"{layer}.weight"] = w + (b.flatten(1) @ a.flatten(1)).view(w.shape)
        if (bias := f"{layer}.base_layer.bias") in found:
            found[f"{layer}.bias"] = found.pop(bias)
    return found
