"""The oracle takes the same random draws and discrete choices as the parallel run did.

Each rank records them with the values that they were made on. The root finds those values in the
oracle's and hands it the outcome: any draw, and a choice only if it is a near-tie there too.
"""

from parcheck.oracle.replay.deviations import Deviation
from parcheck.oracle.replay.recording import Recorder
from parcheck.oracle.replay.settling import Replay

__all__ = ["Deviation", "Recorder", "Replay"]
