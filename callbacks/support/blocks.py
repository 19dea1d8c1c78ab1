"""Finding the blocks of any model, and its layers of a type."""

from collections import defaultdict
from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import nn

from fedcv import model_tensors
from fedcv.errors import listing, require


def find_blocks(model: nn.Module, patterns: Sequence[str] | None = None) -> dict[str, list[str]]:
    """By block, in the order of their definition, the names of its tensors.

    The blocks are the modules that match ``patterns``. Without those they are the repeated composite modules of the
    kind that holds the most parameters: Transformer layers, or a ResNet's residual blocks. If no such kind holds half
    of the model, each layer with a weight matrix is a block, apart from the first and the last.
    """
    modules = {path: module for path, module in model.named_modules() if path and _size(module)}
    paths = _matching(modules, patterns) if patterns else _repeated(modules, _size(model)) or _layers(modules)
    names = model_tensors(model)
    blocks = {path: [name for name in names if name.startswith(f"{path}.")] for path in paths}
    return {path: tensors for path, tensors in blocks.items() if tensors}  # a tied layer's tensors belong to its twin


def tensors_of(model: nn.Module, types: tuple[type[nn.Module], ...]) -> list[str]:
    """The names of the parameters and buffers in layers of these types, whatever the layers are called."""
    layers = [layer for layer in model.modules() if isinstance(layer, types)]
    owned = {id(tensor) for layer in layers for tensor in (*layer.parameters(), *layer.buffers())}
    return [name for name, tensor in model_tensors(model).items() if id(tensor) in owned]


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _matching(modules: dict[str, nn.Module], patterns: Sequence[str]) -> list[str]:
    for pattern in patterns:
        require(
            any(fnmatchcase(path, pattern) for path in modules),
            f"blocks: no module with parameters matches {pattern!r}. The model has {listing(modules)}.",
        )
    found = [path for path in modules if any(fnmatchcase(path, pattern) for pattern in patterns)]
    return [path for path in found if not any(path.startswith(f"{outer}.") for outer in found)]


def _repeated(modules: dict[str, nn.Module], total: int) -> list[str]:
    kinds: dict[tuple[type, ...], list[str]] = defaultdict(list)
    for path, module in modules.items():
        children = [type(child) for child in module.children()]
        if children and not isinstance(module, nn.ModuleList | nn.ModuleDict):
            kinds[(type(module), *(children if type(module) is nn.Sequential else ()))].append(path)

    def merit(paths: list[str]) -> tuple[int, bool, int]:
        """Of kinds that hold the same parameters, prefer a class of its own to a Sequential, and then the outer."""
        return sum(_size(modules[p]) for p in paths), type(modules[paths[0]]) is not nn.Sequential, -len(paths[0])

    innermost = ([p for p in paths if not any(q.startswith(f"{p}.") for q in paths)] for paths in kinds.values())
    return max((paths for paths in innermost if len(paths) > 1 and 2 * merit(paths)[0] >= total), key=merit, default=[])


def _layers(modules: dict[str, nn.Module]) -> list[str]:
    found = [path for path, module in modules.items() if any(p.ndim > 1 for p in module.parameters(recurse=False))]
    return [path for path in found if not any(path.startswith(f"{outer}.") for outer in found)][1:-1]
