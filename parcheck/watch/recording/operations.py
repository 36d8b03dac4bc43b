"""Shows each tensor operation to the guards that ask for it, and costs nothing while none does.

Each op has a kernel on a dispatch key that torch leaves free, and a thread includes that key only
while it is observed. Unlike a dispatch mode, that can begin and end at any point of the user's
code, leaves torch.compile on, and does not change the paths that torch's own kernels take.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any, Protocol

from parcheck.hooks import dynamo, frames, patches, torch_private
from parcheck.hooks.autograd import nodes_behind
from parcheck.watch.recording import sites, uses
from parcheck.watch.recording.uses import Use

unobserved = torch_private.without_operation_key
# They touch no elements, and are common. The results of the first four must not reach Python
# either, since torch goes on to give them a class. A cast that does anything shows as its copy.
_SKIPPED = (
    "detach detach_ alias lift_fresh record_stream view t transpose.int select.int slice.Tensor "
    "unsqueeze expand permute as_strided mT narrow split.Tensor split_with_sizes unflatten.int "
    "promote_types to.dtype _fused_sdp_choice"
)


class Observer(Protocol):
    def before_operation(self, stream: int | None = None) -> Any:
        """What it returns comes back as `began`. With no `stream` it is the current one."""

    def after_operation(self, began: Any, name: str, uses: list[Use]) -> None: ...


@dataclass
class _Backward:
    """A backward pass that is running."""

    roots: Sequence[Any]
    caller: FrameType
    is_observed: bool
    hooks: list[Any] = field(default_factory=list)


class _Thread(threading.local):
    operations = 0  # how many it has been seen to run on memory
    launches = 0  # those of them that were kernels or collectives


_observers: list[Observer] = []
_fillers: list[Callable[[Any], None]] = []
_backwards: list[_Backward] = []
_thread = _Thread()
_libraries: list[Any] = []
_intercepted: set[str] = set()
_custom_ops_last_time: list[int] = []  # how many there were


def install() -> None:
    if not _libraries:
        key = torch_private.claim_operation_key()
        torch_private.wrap_backward(_backward)
        patches.wrap(threading.Thread, "_bootstrap_inner", _run_thread)
        _libraries.append(key)
        # A fork, such as a DataLoader's worker, is no rank and cannot ask CUDA anything.
        os.register_at_fork(after_in_child=_observers.clear)


def intercept() -> None:
    """aten has thousands, so this takes a while. Other ops show by their insides."""
    if not _intercepted:
        _intercepted.update(f"aten::{name}" for name in _SKIPPED.split())
        names = set(torch_private.op_names("aten")) - _intercepted
        kernels: dict[str, Any] = {name: partial(_kernel, name) for name in names}
        _libraries.append(torch_private.intercept_operations("aten", kernels))
        names = set(filter(uses.SYMMETRIC_KERNEL.search, torch_private.op_names("symm_mem")))
        kernels = {name: partial(_kernel, name) for name in names}
        _libraries.append(torch_private.intercept_operations("symm_mem", kernels))
    custom = torch_private.custom_op_names()
    if _custom_ops_last_time == [len(custom)]:
        return
    _custom_ops_last_time[:] = [len(custom)]
    for name in set(custom) - _intercepted:
        _intercepted.add(name)
        kernels = {name: partial(_kernel, name)}
        _libraries.append(torch_private.intercept_operations(name.partition("::")[0], kernels))


def start(observer: Observer, *, first: bool = False) -> None:
    """Observe this thread, the backward passes that it runs, and the threads that start later."""
    if not _libraries:
        return
    if observer not in _observers:
        intercept()
        _observers.insert(0 if first else len(_observers), observer)
    _refresh()
    # The engine gives every node the thread's state as it was when backward() was called.
    for backward in _backwards if torch_private.in_backward() else ():
        if not backward.is_observed:
            backward.is_observed = True
            nodes = set(nodes_behind(backward.roots)) - {torch_private.current_node()}
            backward.hooks = [node.register_prehook(_refresh) for node in nodes]


def stop(observer: Observer) -> None:
    if observer in _observers:
        _observers.remove(observer)
        _refresh()


@contextmanager
def on_uninitialised(fill: Callable[[Any], None]) -> Iterator[None]:
    """Hand each result of `empty` and its kin to `fill`, whose writes no observer sees."""
    install()
    intercept()
    _fillers.append(fill)
    _refresh()
    try:
        yield
    finally:
        _fillers.pop()
        _refresh()


def count_one() -> None:
    """For a collective, which does not come through here."""
    _thread.operations += 1
    _thread.launches += 1


def launches() -> int:
    return _thread.launches


def is_observed() -> bool:
    """Whether this thread's operations are being shown to any guard."""
    return bool(_observers) and torch_private.has_operation_key()


def launched(name: str, used: list[Use], stream: int | None = None) -> None:
    """Show the guards an operation that does not pass through the dispatcher."""
    __tracebackhide__ = True
    count_one()
    with torch_private.no_torch_function(), unobserved():
        for observer in tuple(_observers):
            observer.after_operation(observer.before_operation(stream), name, used)


def where() -> str:
    """The line of the operation at hand. In backward it may have none but its node."""
    site, node = sites.origin(sys._getframe()).site, torch_private.current_node()
    if node is None:
        return f"at {site}"
    if site == sites.NOWHERE and _backwards:  # a GPU's backward has a thread of its own
        site = sites.origin(_backwards[-1].caller).site
    return f"at {site}, in backward ({node.name().rpartition('::')[2]})"


def what(name: str) -> str:
    """An operation of our own is one step of a check, as far as the user is concerned."""
    return (
        "check" if frames.owner_of(frames.caller(sys._getframe())) is frames.Owner.HARNESS else name
    )


@dynamo.uncompiled
def _refresh(*_: Any) -> None:
    torch_private.include_operation_key(bool(_observers or _fillers))


def _run_thread(run: Callable[..., None], thread: threading.Thread) -> None:
    _refresh()
    run(thread)


def _backward(run: Callable[..., Any], roots: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    _refresh()
    backward = _Backward(roots, sys._getframe(), is_observed=bool(_observers))
    _backwards.append(backward)
    try:
        return run(roots, *args, **kwargs)
    finally:
        _backwards[:] = [other for other in _backwards if other is not backward]
        del backward.caller  # this frame: the cycle would keep the graph alive
        for hook in backward.hooks:
            hook.remove()
        _refresh()


@dynamo.uncompiled
def _kernel(name: str, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    signature, include = uses.signature(name), torch_private.include_operation_key
    include(False)
    try:
        # The user's own code may run inside a custom op, or in a hook on what autograd saves.
        looks_inside = not signature.is_builtin or torch_private.has_saved_tensor_hooks()
        if looks_inside and _is_a_step_of_another(sys._getframe().f_back):
            return signature.run(keys, args, kwargs, observed=False)
        begun = [(observer, observer.before_operation()) for observer in tuple(_observers)]
        count = _thread.operations
        result = signature.run(keys, args, kwargs, observed=looks_inside)
        if _fillers and signature.leaves_unwritten:
            with torch_private.no_modes():
                _fillers[-1](result)
        # A custom op speaks for itself only if nothing was seen inside it.
        if begun and (signature.is_builtin or _thread.operations == count):
            with torch_private.no_torch_function():
                if used := signature.uses(args, kwargs, result):
                    _thread.operations += 1
                    for observer, began in begun:
                        observer.after_operation(began, signature.name, used)
        return result
    finally:
        include(bool(_observers or _fillers))


def _is_a_step_of_another(caller: FrameType | None) -> bool:
    return caller is not None and caller.f_code is uses.Signature.run.__code__
