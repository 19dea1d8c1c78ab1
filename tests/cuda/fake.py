"""A stand-in for a GPU. Its tensors live on the CPU, but say that they are on CUDA, and may not meet the host's."""

from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch

import torch
from lightning.fabric import Fabric
from torch.overrides import TorchFunctionMode

from fedcv.engine.stacked import tape
from fedcv.engine.stacked.trees import leaves
from fedcv.system import devices

GPU = torch.device("cuda", 0)
WAITS = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__", "equal", "nonzero", "unique", "bincount"}
CROSS = {"copy_", "_foreach_copy_", "new_tensor", "__set__", "_has_compatible_shallow_copy_type", "view_as"}


def memory(tensor):
    with torch._C.DisableTorchFunction():
        while torch._C._functorch.is_batchedtensor(tensor):
            tensor = torch._C._functorch.get_unwrapped(tensor)
        return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()


def there(tensor):
    return getattr(memory(tensor), "on_gpu", False)


def put_there(tree):
    for leaf in leaves(tree):
        if isinstance(leaf, torch.Tensor):
            memory(leaf).on_gpu = True
    return tree


class FakeGPU(TorchFunctionMode):
    """``waits`` counts what makes the host wait for the device, and ``uploaded`` the bytes that go to it."""

    def __init__(self):
        super().__init__()
        self.waits, self.uploaded = Counter(), 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "__get__":
            return self.attribute(func, args[0])
        if name in ("to", "cpu") or (name == "as_tensor" and isinstance(args[0], torch.Tensor)):
            return self.move(name, args[0], args[1:], kwargs)
        if name == "__deepcopy__":
            return put_there(func(*args)) if there(args[0]) else func(*args)
        if name == "_parse_to":
            return func(*args, **kwargs)
        tensors = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        on_gpu = any(map(there, tensors))
        if on_gpu:
            self.check(name, tensors)
        if (device := kwargs.get("device")) is not None:
            on_gpu, kwargs["device"] = torch.device(device).type == "cuda", "cpu"
        if on_gpu and name in ("tensor", "new_tensor", "as_tensor"):
            self.waits[name] += 1
        result = func(*args, **kwargs)
        return put_there(result) if on_gpu and name not in ("copy_", "_foreach_copy_") else result

    def attribute(self, func, tensor):
        owner = func.__self__
        name, value = getattr(owner, "fget", owner).__name__, func(tensor)
        if name in ("device", "is_cuda", "is_cpu", "grad") and there(tensor):
            return {"device": GPU, "is_cuda": True, "is_cpu": False}.get(name, put_there(value))
        return value

    def move(self, name, tensor, args, kwargs):
        copy = kwargs.pop("copy", False)
        device, dtype, unwaited, _ = torch._C._nn._parse_to(*(["cpu"] if name == "cpu" else args), **kwargs)
        to_gpu = there(tensor) if device is None else device.type == "cuda"
        to_gpu = there(args[0]) if args and isinstance(args[0], torch.Tensor) else to_gpu
        if crosses := to_gpu != there(tensor):
            self.uploaded += to_gpu * tensor.numel() * tensor.element_size()
            self.waits["copy"] += not (to_gpu and unwaited)
        result = tensor.to(dtype or tensor.dtype, copy=copy or crosses)
        return put_there(result) if to_gpu else result

    def check(self, name, tensors):
        assert name not in ("numpy", "__array__"), "a tensor on the GPU has no NumPy array"
        masked = name == "__getitem__" and any(t.dtype == torch.bool for t in tensors[1:])
        self.waits[name] += name in WAITS or masked
        host = [tensor for tensor in tensors if not there(tensor)]
        if name in CROSS or name in ("__getitem__", "__setitem__"):
            assert name in CROSS or there(tensors[0]), f"{name}: a tensor on the host is indexed by one on the GPU"
            self.waits[name] += name != "__set__" and name[0] != "_" and name != "view_as" and bool(host)
            return
        writes = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
        mixed = any(t.ndim or name in ("stack", "equal") or (writes and t is tensors[0]) for t in host)
        assert not mixed, f"{name} mixes tensors on the GPU with tensors on the host"


class FakeGraphs:
    def __init__(self, device):
        pass

    def record(self, function, arguments):
        results, replay, obstacle = tape.record(function, arguments)

        def on_gpu(given):
            with torch._C.DisableTorchFunction():
                return put_there(replay(given))

        return devices.Recording(results, replay and on_gpu, obstacle)


@contextmanager
def fake_gpu(memory_bytes=2**32):
    with (
        patch.object(Fabric, "device", GPU),
        patch.object(devices, "GraphPool", FakeGraphs),
        patch.object(devices, "cuda_generator", lambda device: torch.default_generator),
        patch.object(torch.cuda, "get_device_properties", lambda _: type("", (), {"total_memory": memory_bytes})),
        FakeGPU() as gpu,
    ):
        yield gpu
