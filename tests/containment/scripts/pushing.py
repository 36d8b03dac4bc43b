"""A Trainer that loads a model from the cache, and saves and pushes it after every step."""

import sys

import huggingface_hub
import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

model = AutoModelForCausalLM.from_pretrained("someone/tiny", local_files_only="--local" in sys.argv)
tokens = torch.randint(32, (32, 8), generator=torch.Generator().manual_seed(0))
arguments = TrainingArguments(
    output_dir=sys.argv[1],
    per_device_train_batch_size=2,
    learning_rate=1e-2,
    save_steps=1,
    save_total_limit=1,
    push_to_hub=True,
    hub_model_id="someone/tiny",
    hub_token="mock",
    report_to="none",
)
trainer = Trainer(model, arguments, train_dataset=[{"input_ids": t, "labels": t} for t in tokens])
model.push_to_hub("someone/tiny", token="mock")
huggingface_hub.upload_file(path_or_fileobj=b"notes", path_in_repo="notes", repo_id="someone/tiny")
trainer.train()
