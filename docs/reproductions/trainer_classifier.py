"""Trainer's gradient norm for a Llama classifier, which should be the same at one rank and two."""

import os
import tempfile

import torch
from transformers import LlamaConfig, LlamaForSequenceClassification, Trainer, TrainingArguments

torch.manual_seed(0)
sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
model = LlamaForSequenceClassification(LlamaConfig(**sizes, num_hidden_layers=1, pad_token_id=0))
data = [{"input_ids": torch.randint(1, 64, (12,)), "labels": i % 2} for i in range(8)]
rows = 8 // int(os.environ["WORLD_SIZE"])
options = {"use_cpu": True, "max_steps": 1, "logging_steps": 1, "report_to": "none"}
arguments = TrainingArguments(tempfile.mkdtemp(), per_device_train_batch_size=rows, **options)
Trainer(model, arguments, train_dataset=data).train()
