"""torch.compile: switched off between worlds, and left on where it may be the change."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from parcheck.hooks import patches, torch_private
from parcheck.script.rank.stand_ins.dropout import DropoutSwitch
from parcheck.script.recording import ScriptRecording

Follow = Callable[[Callable[..., Any], object, Any, Any], Any]
"""Makes a call, given what was compiled and the arguments."""


def switch_off(recording: ScriptRecording) -> None:
    def compile(original: patches.Original, model: Any = None, **options: Any) -> Any:
        recording.note("torch.compile was switched off.")
        return original(model, backend="eager")  # the default one takes seconds to import

    torch.compiler.set_stance("force_eager")
    patches.wrap(torch, "compile", compile)


def follow(follow_call: Follow, recording: ScriptRecording) -> None:
    """Let the script compile, with none of parcheck's hooks in what is traced."""
    is_inside = False

    def followed(function: Callable[..., Any], model: object) -> Callable[..., Any]:
        def unhooked(*args: Any, **kwargs: Any) -> Any:
            nonlocal is_inside
            is_inside = True
            try:
                with torch_private.as_dynamo_expects(kept_mode=DropoutSwitch):
                    return function(*args, **kwargs)
            finally:
                is_inside = False

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if is_inside:
                return function(*args, **kwargs)
            recording.compiles = True
            return follow_call(unhooked, model, args, kwargs)

        return call

    def compile(original: patches.Original, model: Any = None, **options: Any) -> Any:
        if model is None:
            return functools.partial(compile, original, **options)
        compiled = original(torch_private.unpatched_call(model), **options)
        if not isinstance(compiled, nn.Module):
            return followed(compiled, getattr(model, "__self__", model))
        compiled.forward = followed(compiled.forward, model)
        return compiled

    patches.wrap(torch, "compile", compile)
