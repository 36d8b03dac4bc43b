"""torch's own wrappers of whole parameters: DDP, torch.compile and activation checkpointing."""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

from parcheck.engines.base import Engine, ScriptHooks
from parcheck.hooks import patches, torch_private

# DDP's own hooks that give up precision on purpose.
_COMPRESSIONS = {
    "fp16_compress_hook", "bf16_compress_hook", "powerSGD_hook", "batched_powerSGD_hook",
    "quantization_pertensor_hook", "quantization_perchannel_hook",
}  # fmt: skip


class Plain(Engine):
    wrappers = ("DistributedDataParallel", "OptimizedModule")
    wrapped_as = ("_orig_mod", "_checkpoint_wrapped_module")
    slow_imports = ("torch._dynamo.repro.after_dynamo",)

    def parallelism(self, module: nn.Module) -> str:
        return "DDP" if isinstance(module, nn.parallel.DistributedDataParallel) else ""

    def allows_rerun(self, kind: type, in_place: bool) -> bool:
        # A reducer counts passes, and TorchScript keeps the real weights elsewhere.
        is_reduced = "DistributedDataParallel" in kind.__name__
        return not (is_reduced or kind.__module__.startswith("torch.jit"))

    def patch(self, script: ScriptHooks) -> None:
        def register(
            original: patches.Original, model: nn.Module, state: object, hook: Any
        ) -> None:
            name = getattr(hook, "__name__", "")
            if name in _COMPRESSIONS and hook.__module__.startswith("torch."):
                script.note(f"DDP's {name} was switched off.")
            else:
                original(model, state, hook)

        def uncompressed(_: object, hook: Any) -> Any:
            script.note("DDP's compression of gradients was switched off.")
            return hook

        patches.wrap(nn.parallel.DistributedDataParallel, "register_comm_hook", register)
        torch_private.wrap_builtin_comm_hooks(lambda _, model, kind: uncompressed(_, None))
        for name in ("fp16_compress_wrapper", "bf16_compress_wrapper"):
            patches.wrap(default_hooks, name, uncompressed)
