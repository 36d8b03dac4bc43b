import pytest
import torch


@pytest.fixture
def side():
    return torch.cuda.Stream()
