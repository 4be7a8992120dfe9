"""Two stand-in GPUs, "cuda:0" and "cuda:1", that hold real data and refuse what CUDA refuses.

    with StandIn():                      # this thread only
        model.to("cuda:0"); wrap(model).generate(**{k: v.to("cuda:0") for k, v in x.items()})

Data stays on the CPU; each storage carries a label, which `.device` reports, so code takes its
`device.type == "cuda"` branches. Refused: operands on two devices (but for CPU scalars, CPU indices
and copies), a CPU generator for a device tensor, and `.numpy()`. `syncs` counts by source line what
would make the host wait for the stream. NOT modelled: kernels, rounding, memory, streams,
AOTInductor, bitsandbytes, backward passes, other threads.
"""

import sys
from collections import Counter

import torch
from accelerate import dispatch_model
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode_stack,
)
from torch.utils._pytree import tree_leaves

CPU = torch.device("cpu")
ANY_DEVICE = {
    "copy_",
    "expand_as",
    "view_as",
    "reshape_as",
    "_has_compatible_shallow_copy_type",
    "__set__",
    "is_same_size",
    "_foreach_copy_",
    "result_type",
    "__deepcopy__",
}
NO_SCALARS = {"cat", "stack", "index_select", "gather", "scatter", "scatter_", "equal"}
READS = {
    "item",
    "tolist",
    "__bool__",
    "__int__",
    "__float__",
    "__index__",
    "nonzero",
    "equal",
    "masked_select",
    "unique",
    "__contains__",
    "allclose",
}


def _storage(t):
    while torch._C._functorch.is_batchedtensor(t):  # transformers builds some masks under vmap
        t = torch._C._functorch.get_unwrapped(t)
    return t.untyped_storage()


def label(t):
    return CPU if t.layout != torch.strided else getattr(_storage(t), "_on", None) or t.device


def _device(d):
    d = torch.device("cuda", d) if isinstance(d, int) else torch.device(d)
    return torch.device("cuda", d.index or 0) if d.type == "cuda" else d


def _mark(out, device):
    for t in tree_leaves(out if not isinstance(out, tuple) else list(out)):
        if isinstance(t, Tensor) and device.type == "cuda" and not t.is_meta:
            _storage(t)._on = device
    return out


def _refuse(name, devices):
    raise RuntimeError(f"{name} found tensors on several devices: {sorted(map(str, devices))}")


class StandIn(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.syncs = Counter()

    def _sync(self, what):
        f = sys._getframe(2)
        while f.f_back and (
            "/torch/" in f.f_code.co_filename or f.f_code.co_name == "__torch_function__"
        ):
            f = f.f_back
        self.syncs[f"{f.f_code.co_filename}:{f.f_lineno} {what}"] += 1

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "__get__":
            attribute = getattr(func.__self__, "__name__", "")
            if attribute in ("device", "is_cuda", "is_cpu"):
                on = label(args[0])
                return on if attribute == "device" else on.type == attribute[3:]
            return func(*args)
        if name in ("device", "_parse_to", "size", "dim", "__len__"):
            return func(*args, **kwargs)
        if func is torch.autograd.grad:  # The backward pass itself is not checked.
            return tuple(
                _mark(g, label(t)) for g, t in zip(func(*args, **kwargs), args[1], strict=True)
            )
        if name in ("to", "cpu", "cuda", "type_as") and args and isinstance(args[0], Tensor):
            return self._move(name, args[0], args[1:], kwargs)
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor)]
        devices = {label(t) for t in tensors}
        gpus = {d for d in devices if d.type == "cuda"}
        target = next(iter(gpus), CPU)
        if gpus and name in ("numpy", "__array__"):
            raise TypeError(f"can't convert {target} device type tensor to numpy.")
        if gpus and name in READS:
            self._sync(name)
        if name in ("__getitem__", "__setitem__"):
            target = label(args[0])
            index = [i for i in tree_leaves(args[1]) if isinstance(i, Tensor) and i.ndim]
            if any(label(i) not in (CPU, target) for i in index):
                _refuse(name, devices)
            value = args[2] if name == "__setitem__" and index else None
            if isinstance(value, Tensor) and value.numel() > 1 and label(value) != target:
                _refuse(name, devices)
            parts = args[1] if isinstance(args[1], tuple) else (args[1],)
            if target != CPU and (
                any(i.dtype == torch.bool or label(i) == CPU for i in index)
                or any(isinstance(p, list | range) for p in parts)
            ):
                self._sync("index")
        elif name in ANY_DEVICE:
            target = label(tensors[0])
            if name == "copy_" and gpus and CPU in devices:
                self._sync("copy_")
        elif gpus and len(devices) > 1:
            writes_cpu = name.endswith("_") and not name.endswith("__") and label(tensors[0]) == CPU
            on_cpu = [t for t in tensors if label(t) == CPU and (t.ndim or name in NO_SCALARS)]
            if len(gpus) > 1 or on_cpu or writes_cpu:
                _refuse(name, devices)
        if kwargs.get("device") is not None:
            target = _device(kwargs["device"])
            kwargs["device"] = "cpu" if target.type == "cuda" else target
        if target.type == "cuda":
            if kwargs.get("generator") is not None:
                raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
            if name in ("tensor", "as_tensor", "new_tensor") and not isinstance(
                args[name == "new_tensor"], Tensor
            ):
                self._sync("host to device")  # The copy blocks.
        out = func(*args, **kwargs)
        if name in ("as_tensor", "asarray") and tensors and label(tensors[0]) != target:
            out = out.clone()
        if name in ANY_DEVICE - {"__deepcopy__"} or any(out is t for t in tensors):
            return out
        return _mark(out, target)

    def _move(self, name, t, args, kwargs):
        target, dtype = label(t), kwargs.pop("dtype", None)
        if name in ("cpu", "cuda"):
            args = (CPU if name == "cpu" else (args[0] if args else 0),)
        for a in (*args, kwargs.pop("device", None)):
            if isinstance(a, Tensor):
                target, dtype = label(a), a.dtype
            elif isinstance(a, torch.dtype):
                dtype = a
            elif a is not None and not isinstance(a, bool):
                target = _device(a)
        moves = target != label(t)
        if (
            moves
            and {target.type, label(t).type} == {"cpu", "cuda"}
            and not kwargs.get("non_blocking")
        ):
            self._sync("to")
        kwargs["copy"] = moves or kwargs.get("copy", False)
        return _mark(t.to("cpu" if target.type == "cuda" else target, dtype, **kwargs), target)


def split(model):
    """The tower and the first half of the layers on cuda:0; the rest on cuda:1."""
    names = [
        n
        for n, m in model.named_modules()
        if n.count(".") == 1 and "language_model" not in n and "text_model" not in n
    ]
    text, stack = next(
        (n, m) for n, m in model.named_modules() if n.endswith(("language_model", "text_model"))
    )
    places = dict.fromkeys(names, "cuda:0") | {"lm_head": "cuda:1"}
    places |= {
        f"{text}.{n}": "cuda:0" if "embed" in n else "cuda:1"
        for n, _ in stack.named_children()
        if n != "layers"
    }
    places |= {
        f"{text}.layers.{i}": f"cuda:{int(2 * i >= len(stack.layers))}"
        for i in range(len(stack.layers))
    }
    return dispatch_model(model, places, skip_keys=model._skip_keys_device_placement)


class Launches(TorchDispatchMode):
    """Counts the operators that would launch a kernel: all but views and allocations."""

    FREE = ("empty", "new_empty", "_unsafe_view", "_local_scalar", "scalar_tensor", "lift_fresh")

    def __init__(self):
        super().__init__()
        self.ops = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if not func.is_view and not name.startswith(self.FREE):
            self.ops[name] += 1
        return func(*args, **kwargs or {})


class Graph(TorchDispatchMode):
    """Stands in for a CUDA graph: recording changes nothing, and a replay runs the same operators
    on the same tensors, with no Python between them."""

    def __init__(self):
        super().__init__()
        self.calls, self.overwritten, self.on = [], [], True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        if func._schema.is_mutable:
            self.overwritten += [(t, t.clone()) for t in tree_leaves(args[0])]
        out = func(*args, **kwargs or {})
        if not func.is_view:
            self.calls.append((func, args, kwargs or {}, out))
        return out

    def capture_begin(self, *_):
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        self.on = False
        for tensor, before in reversed(self.overwritten):
            tensor.copy_(before)

    def pool(self):
        return None

    def replay(self):
        for mode in _get_current_dispatch_mode_stack():
            if isinstance(mode, Launches):
                mode.ops["graph"] += 1
        with torch._C.DisableTorchFunction(), _disable_current_modes(), torch.inference_mode():
            for func, args, kwargs, out in self.calls:
                new = func(*args, **kwargs)
                for held, value in zip(tree_leaves(out), tree_leaves(new), strict=True):
                    if isinstance(held, Tensor) and held.data_ptr() != value.data_ptr():
                        held.copy_(value)
