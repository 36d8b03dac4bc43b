"""Trainers for the engines that own their training loop, to pass to `check_training`."""

from parcheck.adapters.deepspeed import DeepSpeedTrainer
from parcheck.adapters.pipelining import PipelineTrainer
from parcheck.adapters.zero import ZeroTrainer

__all__ = ["DeepSpeedTrainer", "PipelineTrainer", "ZeroTrainer"]
