"""The fork server imports this, so that each rank need not register the watcher's kernels.

Registering them writes all over the dispatcher's tables, and a fork must first copy those pages.
"""

from parcheck.watch import recorder

recorder.register_kernels()
