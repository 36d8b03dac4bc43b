"""A loader with workers, with side streams for the next batch and for a metric: [FAULT]."""

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("nccl")
torch.backends.cudnn.benchmark = True
torch.manual_seed(0)
data = TensorDataset(torch.randn(128, 3, 16, 16), torch.randint(10, (128,)))
model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.GELU(), nn.Conv2d(16, 16, 3), nn.GELU())
model.extend([nn.AdaptiveAvgPool2d(3), nn.Flatten(), nn.Linear(144, 10)])
model = nn.parallel.DistributedDataParallel(model.cuda(), device_ids=[0])
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
sampler = None if "samples" in sys.argv else DistributedSampler(data)
loader = DataLoader(data, batch_size=8, sampler=sampler, num_workers=2, pin_memory=True)


def prefetched(batches):
    main, side, ready = torch.cuda.current_stream(), torch.cuda.Stream(), None
    for batch in batches:
        with torch.cuda.stream(side):
            coming = [tensor.cuda(non_blocking=True) for tensor in batch]
        if ready:
            yield ready
        if "race" not in sys.argv:
            main.wait_stream(side)
        for tensor in coming:
            tensor.record_stream(main)
        ready = coming
    yield ready


main, logging = torch.cuda.current_stream(), torch.cuda.Stream()
for images, labels in prefetched(loader):
    optimizer.zero_grad()
    logits = model(images)
    F.cross_entropy(logits, labels).backward()
    if "early" not in sys.argv:
        logging.wait_stream(main)
    with torch.cuda.stream(logging):
        accuracy = (logits.argmax(1) == labels).float().mean()
    main.wait_stream(logging)
    optimizer.step()
