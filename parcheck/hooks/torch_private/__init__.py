"""Every use that the harness makes of torch's private names: look here first on a new release.

Callers write `torch_private.name`, whichever file holds it.
"""

# ruff: noqa: F403
from parcheck.hooks.torch_private.attention import *
from parcheck.hooks.torch_private.autograd import *
from parcheck.hooks.torch_private.collectives import *
from parcheck.hooks.torch_private.compiler import *
from parcheck.hooks.torch_private.dispatch import *
from parcheck.hooks.torch_private.gpus import *
from parcheck.hooks.torch_private.operators import *
from parcheck.hooks.torch_private.process_groups import *
from parcheck.hooks.torch_private.resetting import *
from parcheck.hooks.torch_private.tensors import *
from parcheck.hooks.torch_private.training import *
