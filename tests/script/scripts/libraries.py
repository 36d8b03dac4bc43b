"""The same regression with a library that owns the loop: LIBRARY [FAULT]."""

import os
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

library, fault = [*sys.argv, ""][1:3]
world = int(os.environ["WORLD_SIZE"])
torch.manual_seed(0)
data = [{"x": x, "labels": x[:2].sin()} for x in torch.randn(100, 8)]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 2))

    def forward(self, x, labels):
        return {"loss": F.mse_loss(self.layers(x), labels) * (world if fault == "scaled" else 1)}


if library == "trainer":
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        "out",
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        learning_rate=1e-2,
        bf16=True,
        tf32=True,
        report_to=[],
        save_steps=2,
    )
    Trainer(Model(), arguments, train_dataset=data).train()

if library == "accelerate":
    from accelerate import Accelerator

    accelerator, model = Accelerator(), Model()
    loader = DataLoader(data, batch_size=4, shuffle=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    length = 25 if fault == "schedule" else len(loader)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / length)
    model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)
    for batch in loader:
        accelerator.backward(model(**batch)["loss"])
        accelerator.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()

if library == "lightning":
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=1e-2)

    lightning.Trainer(
        accelerator="gpu",
        devices=8,
        max_epochs=2,
        accumulate_grad_batches=2,
        gradient_clip_val=0.1,
        use_distributed_sampler=fault != "samples",
    ).fit(Module(), DataLoader(data, batch_size=4), DataLoader(data[:16], batch_size=4))

if library.startswith("zero"):
    import deepspeed

    deepspeed.init_distributed()
    model = Model()
    config = {"train_batch_size": 16, "train_micro_batch_size_per_gpu": 4, "gradient_clipping": 0.1}
    config["zero_optimization"] = {"stage": int(library[-1])}
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for batch in DataLoader(data, batch_size=4, sampler=DistributedSampler(data)):
        batch = {name: tensor.to(engine.device) for name, tensor in batch.items()}
        engine.backward(engine(**batch)["loss"])
        engine.step()
