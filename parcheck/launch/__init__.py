"""Starts ranks, keeps them warm and watches over them. It knows nothing of pytest.

`rank` and `state` run on the ranks and import torch; the rest does not.
"""


class LaunchError(Exception):
    """Ranks could not be started: the fork server or a launched process is gone."""
