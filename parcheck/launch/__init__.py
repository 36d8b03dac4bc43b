"""Starts ranks, keeps them warm and supervises them. It knows nothing of pytest.

To run something on ranks, describe it as a `messages.Program`, take a pool from `pools`, and give
the pool a `Job` through a `supervisor.Supervisor`. `failure.failure_of` then says what went wrong.
`rank` and `state` run on the ranks and import torch; the rest does not.
"""


class LaunchError(Exception):
    """Ranks could not be started: the fork server or a launched process is gone."""
