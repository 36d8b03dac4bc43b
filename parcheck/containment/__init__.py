"""Keeps a script from changing the user's files, and from reaching other machines.

The kernel holds the line, in the best way that it offers:

- `overlays`: in namespaces of its own, a run writes to layers that lie over the real folders;
- `landlock` and `gate` refuse its writes, and `view` gives Python another place to make them.

The command holds a `sandbox`. That starts the `warden`, a process that sets all this up, starts the
fork server inside it, and clears up however the command ends. Nothing here loads torch.
"""
