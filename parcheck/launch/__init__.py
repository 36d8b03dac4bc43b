"""Starts ranks, keeps them warm and watches over them. It knows nothing of pytest.

`rank`, `state` and `private` run on the ranks and import torch; the rest does not.
"""
