"""A private copy of a model's modules that shares its weights.

Every hook goes on the copy. The user's model is never touched, so nothing can be left on it, and
calls in other threads see neither our hooks nor our rotary offsets.
"""

from collections import OrderedDict
from functools import partial, update_wrapper
from types import CellType, FunctionType, MethodType
from typing import Any, Self

import torch
from torch import Tensor, nn

_CONTAINERS = (dict, OrderedDict, set)
# Generating never changes these, and each copy brings the next full garbage collection nearer.
_IDLE = {name for name in vars(nn.Module()) if "backward" in name or "state_dict" in name}


def _uncompiled(module: Any) -> Any:
    return module._modules.get("_orig_mod", module)


def core_of(model: Any) -> Any:
    """The model inside `torch.compile`'s wrapper and PEFT's."""
    model = _uncompiled(model)
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def hooks_on(module: nn.Module) -> dict[int, Any]:
    """The module's forward hooks and pre-hooks, by their handles' ids."""
    return {**module._forward_hooks, **module._forward_pre_hooks}


def tensor_holders(module: nn.Module) -> list[dict[str, Any]]:
    """The mappings in which a module keeps its own parameters, buffers and other tensors."""
    return [module._parameters, module._buffers, vars(module)]


class WeightSharingCopy:
    """`model` is the copy. As a context manager, it is taken apart at the end of the block."""

    def __init__(self, model: nn.Module) -> None:
        self._pairs: dict[int, tuple[nn.Module, nn.Module]] = {}
        self.model: Any = self._copy(model)
        for _, copied in self._pairs.values():
            for name, value in vars(copied).items():
                if callable(value):
                    vars(copied)[name] = self._rebind(value)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        # Hooks form reference cycles, which would hold tensors until a full collection.
        for _, copied in self._pairs.values():
            vars(copied).clear()

    def _copy(self, module: Any) -> Any:
        if module is None or isinstance(module, torch.jit.ScriptModule):
            return module
        # What `torch.compile` made would go on calling the original.
        module = _uncompiled(module)
        if id(module) not in self._pairs:
            copied = object.__new__(type(module))
            self._pairs[id(module)] = module, copied
            state = {
                name: value.copy() if type(value) in _CONTAINERS and name not in _IDLE else value
                for name, value in vars(module).items()
            }
            state.pop("_compiled_call_impl", None)
            state["_modules"] = {name: self._copy(m) for name, m in module._modules.items()}
            # Length-dependent rotary scaling overwrites its frequencies in place.
            for name, buffer in module._buffers.items():
                if name.endswith("inv_freq") and buffer is not None:
                    state["_buffers"][name] = buffer.clone()
            vars(copied).update(state)
        return self._pairs[id(module)][1]

    def _rebind(self, value: Any, closures: bool = True) -> Any:
        """Point a callable that accelerate, PEFT or the user set on a module at the copy."""
        if isinstance(value, nn.Module):
            return self._pairs.get(id(value), (value, value))[1]
        if isinstance(value, MethodType):
            return MethodType(value.__func__, self._rebind(value.__self__, closures=False))
        if isinstance(value, partial):
            args = map(self._rebind, value.args)
            rebound = partial(self._rebind(value.func, closures=False), *args, **value.keywords)
            vars(rebound).update(vars(value))
            return rebound
        if isinstance(value, FunctionType) and value.__closure__ and closures:
            if hasattr(value, "_torchdynamo_orig_callable"):
                return self._rebind(value._torchdynamo_orig_callable)
            cells = tuple(map(self._rebind_cell, value.__closure__))
            function = FunctionType(value.__code__, value.__globals__, None, None, cells)
            function.__defaults__, function.__kwdefaults__ = (
                value.__defaults__,
                value.__kwdefaults__,
            )
            return update_wrapper(function, value)
        return value

    def _rebind_cell(self, cell: CellType) -> CellType:
        rebound = self._rebind(cell.cell_contents, closures=False)
        return cell if rebound is cell.cell_contents else CellType(rebound)

    def tensors_set_during_forward(self, root: nn.Module) -> dict[tuple[str, str], Tensor]:
        """The tensors that running left on the modules, such as Qwen's rotary offsets."""
        originals = {id(copied): vars(module) for module, copied in self._pairs.values()}
        return {
            (path, name): value
            for path, copied in root.named_modules()
            for name, value in vars(copied).items()
            if type(value) is Tensor and value is not originals.get(id(copied), {}).get(name)
        }
