"""This adapter reaches the private parts of torch's tensors, storages, compilers and DataLoader."""

import os
import re
import sys
from collections.abc import Callable
from operator import attrgetter
from typing import Any

#: These return the tensor that a tensor is a view of, and a number that identifies a storage.
view_base, storage_id = attrgetter("_base"), attrgetter("_cdata")
#: These arguments, which may be large, are the same for all of a DataLoader's workers.
LOADER_COMMON = {"dataset": "dataset", "collate_fn": "collate_fn", "init_fn": "worker_init_fn"}


def has_hooks(tensor: Any) -> bool:
    return bool(tensor._backward_hooks or getattr(tensor, "_post_accumulate_grad_hooks", None))


def with_state(plain: Any, kind: Any, requires_grad: bool, grad: Any, attributes: Any) -> Any:
    import torch

    if kind is torch.Tensor:
        tensor = plain.requires_grad_(requires_grad)
    else:
        tensor = torch.Tensor._make_subclass(kind, plain, requires_grad)
    if grad is not None:
        tensor.grad = grad
    vars(tensor).update(attributes)
    return tensor


def tensor_on(storage: Any, offset: int, dtype: Any, shape: Any, strides: Any, bits: int) -> Any:
    """Return a view of a storage. Bit 1 of ``bits`` conjugates it, and bit 2 negates it."""
    torch = sys.modules["torch"]
    tensor = torch.empty(0, dtype=dtype, device=storage.device)
    tensor.set_(storage, offset, shape, *(() if strides is None else (strides,)))
    if bits & 1:
        tensor = tensor.conj()
    return tensor._neg_view() if bits & 2 else tensor


def quantizer_of(tensor: Any) -> dict[str, Any]:
    """Return a quantized tensor's parameters, for `quantized_on`."""
    if tensor.qscheme() == sys.modules["torch"].per_tensor_affine:
        return {"scale": tensor.q_scale(), "zero_point": tensor.q_zero_point()}
    return {
        "scales": tensor.q_per_channel_scales(),
        "zero_points": tensor.q_per_channel_zero_points(),
        "axis": tensor.q_per_channel_axis(),
    }


def quantized_on(integers: Any, place: Any, dtype: Any, parameters: dict[str, Any]) -> Any:
    """Return a quantized view of integers. ``place`` overrides their offset, shape and strides."""
    torch = sys.modules["torch"]
    per_tensor = "scale" in parameters
    make = (
        torch._empty_affine_quantized if per_tensor else torch._empty_per_channel_affine_quantized
    )
    place = place or (integers.storage_offset(), integers.shape, integers.stride())
    tensor = make((0,), dtype=dtype, device=integers.device, **parameters)
    return tensor.set_(integers.untyped_storage(), *place)


def names_private_files() -> bool:
    """Return whether `describe_shared` may take a private mapping of a file for a shared one."""
    return bool(sys.modules["torch"].__version__ < (2, 5))


def describe_shared(storage: Any) -> tuple[Any, ...] | None:
    """Return the arguments for `attach_shared`, or None for a private file that `is_shared()`."""
    from torch.multiprocessing import reductions

    try:
        fd = storage._get_shared_fd()
    except RuntimeError as error:
        if "unsupported on Windows" not in str(error):
            # torch uses its "file_system" strategy, under which this call only reads the name.
            manager, name, size = storage._share_filename_cpu_()
            reductions.shared_cache[name] = reductions.StorageWeakRef(storage)
            return "name", name, size, manager
        fd = -1  # Only a mapped file gives that error. The call above would move it off the file.
    if fd < 0:
        path = getattr(storage, "filename", None)
        return ("file", os.path.abspath(path), storage.nbytes()) if path else None
    reductions.shared_cache[reductions.fd_id(fd)] = reductions.StorageWeakRef(storage)
    return "fd", fd, storage.nbytes()


def attach_shared(how: str, what: Any, size: int, manager: Any = None) -> Any:
    import torch
    from torch.multiprocessing import reductions

    kind = torch.UntypedStorage
    if how == "file":
        return kind.from_file(what, True, size)
    key = reductions.fd_id(what) if how == "fd" else what
    storage = reductions.storage_from_cache(kind, key)
    if storage is None:
        if how == "fd":
            storage = kind._new_shared_fd_cpu(what, size)
        else:
            storage = kind._new_shared_filename_cpu(manager, what, size)
        reductions.shared_cache[key] = reductions.StorageWeakRef(storage)
    return storage


def loader_arguments(process: Any) -> dict[str, Any] | None:
    """Return the arguments by name, if the process is a DataLoader's worker."""
    loop = getattr(sys.modules.get("torch.utils.data._utils.worker"), "_worker_loop", None)
    if loop is None or process._target is not loop:
        return None
    arguments = dict(zip(loop.__code__.co_varnames, process._args, strict=False))
    return arguments if {*LOADER_COMMON, "data_queue", "worker_id"} <= arguments.keys() else None


def collate_in(allocate: Callable[[int], memoryview | None]) -> None:
    """Have the default collate make its batches in memory from ``allocate``, or else in ordinary memory.

    By itself it would put each batch in /dev/shm, with a descriptor of its own.
    """
    torch = sys.modules["torch"]

    def new_storage(kind: Any, size: int, *, device: Any = "cpu") -> Any:
        memory = allocate(size) if str(device) == "cpu" else None
        if memory is None:
            return kind(size, device=device)
        return torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()

    torch.UntypedStorage._new_shared = classmethod(new_storage)


def _compiler_settings(context: Any) -> dict[str, Any] | None:
    """Return the arguments of the `optimize` call behind a context, or None if it disables."""
    if not (backend := context.callback):
        return None
    for _ in range(20):
        # The attribute has the second name before torch 2.9.
        names = "_torchdynamo_orig_backend", "_torchdynamo_orig_callable"
        if not (inner := [getattr(backend, name) for name in names if hasattr(backend, name)]):
            break
        backend = inner[0]
    whole = bool(getattr(context, "fullgraph", False))
    return {"backend": backend, "nopython": whole, "dynamic": getattr(context, "_dynamic", None)}


def compiled_function_parts(function: Any) -> tuple[Any, Any] | None:
    """Return the arguments for `compile_again`, if `torch.compile` made the function."""
    if function.__globals__.get("__name__") != "torch._dynamo.eval_frame":
        return None
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    inner = vars(function).get("_torchdynamo_orig_callable")
    if inner is None or "self" not in cells:
        return None
    return _compiler_settings(cells["self"].cell_contents), inner


def is_compiled_module(kind: type) -> bool:
    frames = sys.modules.get("torch._dynamo.eval_frame")
    return issubclass(kind, getattr(frames, "OptimizedModule", ()))


def compiled_module_parts(module: Any) -> tuple[Any, Any]:
    """Return the arguments for `compile_again`."""
    return _compiler_settings(module.dynamo_ctx), module._orig_mod


def compile_again(settings: dict[str, Any] | None, original: Any) -> Any:
    from torch import _dynamo

    if settings is None:
        return _dynamo.disable(original)
    return _dynamo.optimize(**settings)(original)


def hooks_of(module: Any) -> dict[str, Any]:
    """Return the tables of a module's hooks that are not empty, by attribute."""
    return {name: value for name, value in vars(module).items() if "hook" in name and value}


def add_hooks(module: Any, hooks: dict[str, Any]) -> None:
    vars(module).update(hooks)


def script_code(scripted: Any) -> Any:
    """Return TorchScript's code without the numbers that make its class names unique."""
    graph = scripted.inlined_graph
    constants = [n.output().toIValue() for n in graph.findAllNodes("prim::Constant")]
    tensors = [value for value in constants if isinstance(value, sys.modules["torch"].Tensor)]
    steps = re.sub(r"___torch_mangle_\d+\.| #.*", "", str(graph))
    return steps, tensors


def restore_script_mark(function: Any) -> None:
    """Renew the mark of `torch.jit.ignore` and the like, a string that torch compares with `is`."""
    if (mark := vars(function).get("_torchscript_modifier")) is not None:
        from torch._jit_internal import FunctionModifiers

        own = (value for value in vars(FunctionModifiers).values() if value == mark)
        vars(function)["_torchscript_modifier"] = next(own, mark)


def is_parametrized(kind: type) -> bool:
    """Return whether `register_parametrization` made this class for one module."""
    refusal = vars(kind).get("__getstate__")
    return getattr(refusal, "__module__", None) == "torch.nn.utils.parametrize"


def parametrize_again(module: Any, state: Any) -> None:
    """Give a bare module its state, and the properties that compute its parametrized tensors."""
    from torch.nn.utils import parametrize

    module.__setstate__(state)
    parametrize._inject_new_class(module)
    for name in module.parametrizations:
        parametrize._inject_property(module, name)
