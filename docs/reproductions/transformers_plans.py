"""Each model's error against one device, in transformers 5.27. All should be 0, as Llama's are.

It saves a checkpoint for each in the working folder.
"""

import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.distributed import DistributedConfig

TINY = {"hidden_size": 64, "intermediate_size": 32, "vocab_size": 64, "num_hidden_layers": 2}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 4, "pad_token_id": 0, "eos_token_id": 0}
EXPERTS = {"moe_intermediate_size": 16, "first_k_dense_replace": 2}
CASES = [
    ("apertus", "tp", {}),
    ("apertus1p5_text", "tp", {}),
    ("glm4_moe", "tp", {"use_qk_norm": True, **EXPERTS}),
    ("phi", "tp", {"qk_layernorm": True}),
    ("hrm_text", "tp", {"head_dim": 16}),
    ("bailing_hybrid", "fsdp", EXPERTS),
    ("kimi_linear", "fsdp", EXPERTS),
    ("olmo_hybrid", "fsdp", {}),
    ("falcon_h1", "fsdp", {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_chunk_size": 8}),
    ("doge", "fsdp", {"is_moe": True, "num_experts": 16, "num_experts_per_tok": 2}),
    ("llama", "tp", {}),  # a control
    ("llama", "fsdp", {}),
]


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def error(ours, theirs):
    return float((whole(ours) - theirs).norm() / theirs.norm().clamp(min=1e-3))


dist.init_process_group("gloo")
for name, plan, options in CASES:
    torch.manual_seed(0)
    config = AutoConfig.for_model(name, **TINY, **options, use_cache=False, initializer_range=0.1)
    AutoModelForCausalLM.from_config(config).save_pretrained(name)
    dist.barrier()
    parallel = DistributedConfig(**{f"{plan}_size": 2})
    one = AutoModelForCausalLM.from_pretrained(name).train()
    two = AutoModelForCausalLM.from_pretrained(name, distributed_config=parallel).train()
    ids = torch.randint(64, (2, 8))
    rows = slice(dist.get_rank(), dist.get_rank() + 1) if plan == "fsdp" else slice(None)
    expected, logits = one(ids).logits, two(ids[rows]).logits
    expected.square().mean().backward(), logits.square().mean().backward()
    pairs = [(two.get_parameter(n), weight) for n, weight in one.named_parameters()]
    weights = max(error(ours.detach(), theirs.detach()) for ours, theirs in pairs)
    gradients = max(error(a.grad, b.grad) for a, b in pairs if b.grad is not None)
    if dist.get_rank() == 0:
        forward = error(logits.detach(), expected.detach()[rows])
        print(
            f"{name} {plan}: weights {weights:.4f}, logits {forward:.4f}, gradients {gradients:.4f}"
        )
dist.destroy_process_group()
