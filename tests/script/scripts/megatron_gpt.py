"""A Megatron-core GPT with grouped queries, a gated MLP and a tied head."""

import os
import sys

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, pipeline_parallel, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.distributed.init_process_group("nccl")
size = 2 if torch.distributed.get_world_size() == 4 else 1
parallel_state.initialize_model_parallel(size, size)
torch.manual_seed(0)
tensor_parallel.model_parallel_cuda_manual_seed(0)
config = TransformerConfig(
    num_layers=2,
    hidden_size=16,
    num_attention_heads=4,
    num_query_groups=2,
    gated_linear_unit=True,
    activation_func=F.silu,
    hidden_dropout=0.0,
    attention_dropout=0.0,
    tensor_model_parallel_size=size,
    pipeline_model_parallel_size=size,
    pipeline_dtype=torch.float32,
    deallocate_pipeline_outputs=True,
    finalize_model_grads_func=None if "unfinalized" in sys.argv else finalize_model_grads,
)
model = GPTModel(
    config,
    get_gpt_layer_local_spec(),
    vocab_size=32,
    max_sequence_length=8,
    pre_process=parallel_state.is_pipeline_first_stage(),
    post_process=parallel_state.is_pipeline_last_stage(),
    share_embeddings_and_output_weights=True,
).cuda()
model = DistributedDataParallel(config, DistributedDataParallelConfig(), model)
optimizer = get_megatron_optimizer(OptimizerConfig(lr=0.01), [model])


def forward_step(batches, model):
    rows = next(batches).cuda()
    positions = torch.arange(8).cuda().expand(2, 8)
    mask = torch.ones(1, 1, 8, 8).triu(1).bool().cuda()
    return model(rows[:, :-1], positions, mask, labels=rows[:, 1:]), lambda each: (each.mean(), {})


batches = iter(torch.randint(32, (8, 2, 9), generator=torch.Generator().manual_seed(0)))
for _ in range(4):
    model.zero_grad_buffer()
    optimizer.zero_grad()
    pipeline_parallel.get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=batches,
        model=model,
        num_microbatches=2,
        seq_length=8,
        micro_batch_size=2,
    )
    optimizer.step()
