"""Every causal language model of transformers that has a parallel plan, made tiny by one rule."""

import dataclasses
import re

import pytest
import torch
import torch.distributed as dist

from parcheck import Shard, check, randomize

transformers = pytest.importorskip("transformers", minversion="5.27")

VOCABULARY, LARGEST = 64, 2_000_000  # parameters
# The first pattern that matches a whole-number option gives its value.
SIZES = {
    "vocab_size.*|unpadded_vocab_size": VOCABULARY,
    "(pad|bos|eos)_token_id": 0,
    ".*per_tok(en)?|moe_k|moe_topk|top_k_experts": 2,
    "n_group|topk_group|first_k_dense_replace|num_dense_layers|.*shared_experts?": 1,
    "num_kv_shared_layers|num_nextn_predict_layers": 0,
    "(n|num|moe_num)_(local_|routed_)?experts": 4,
    "(num_hidden|num|n)_layers?": 2,
    "num_(global_)?key_value_heads|.*num_key_heads|mamba_n_groups": 2,
    ".*_heads?": 4,
    "qk_(rope|nope)_head_dim|.*state(_size)?|.*chunk_size": 8,
    ".*head_dim|mamba_d_head|kv_channels|rotary_dim|hidden_size_per_layer_input": 16,
    "hidden_size|d_model|n_embd": 64,
    ".*intermediate_size.*|.*lora_rank|.*ffn_(hidden_size|dim).*|mamba_d_ssm": 32,
    ".*position_embeddings": 64,
    "sliding_window|attention_chunk_size": 6,
}
NEEDED = "head_dim|.*experts(_per_tok)?"  # some configs leave these None, and then cannot run
SETTLED = {"use_cache": False, "initializer_range": 0.1}


def config_class(architecture):
    return transformers.CONFIG_MAPPING[architecture]


def plans(architecture):
    """FSDP2, and those of tensor and expert parallelism that it has. None if it has neither."""
    own = [
        p for p in ("tp", "ep") if getattr(config_class(architecture), f"base_model_{p}_plan", None)
    ]
    return [*own, "fsdp"] if own else []


def architectures():
    names = transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return [name for name in names if name in transformers.CONFIG_MAPPING and plans(name)]


def defaults(architecture):
    common = {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
    fields = dataclasses.fields(config_class(architecture))
    return {field.name: field.default for field in fields if field.name not in common}


def tiny(architecture, flipped=()):
    options = {}
    for name, value in defaults(architecture).items():
        if name in SETTLED:
            options[name] = SETTLED[name]
        elif name in flipped:
            options[name] = not value
        elif type(value) is float and re.search("drop|jitter", name):
            options[name] = 0.0
        elif type(value) is int or (value is None and re.fullmatch(NEEDED, name)):
            options[name] = next((SIZES[r] for r in SIZES if re.fullmatch(r, name)), value)
    config = config_class(architecture)(**options)
    with torch.device("meta"):
        count = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if count > LARGEST:
        raise ValueError(f"the rule leaves it {count:,} parameters")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).train()
    logits(model, torch.ones(1, 8, dtype=torch.int64)).sum().backward()
    return randomize(model)


def with_options_flipped(architecture):
    """All its boolean options at once, or as many as it will run with."""
    names = [
        n for n, value in defaults(architecture).items() if type(value) is bool and n not in SETTLED
    ]
    try:
        return tiny(architecture, names)
    except Exception:
        model, flipped = tiny(architecture), []
    for name in names:
        try:
            model = tiny(architecture, [*flipped, name])
        except Exception:
            continue
        flipped.append(name)
    return model


def logits(model, ids):
    return model(ids).logits


def check_plan(ctx, folder, made, plan):
    """Both sides are loaded as a user loads them: from one checkpoint."""
    from transformers.distributed import DistributedConfig

    made.save_pretrained(folder / str(ctx.rank))
    dist.barrier()
    load = transformers.AutoModelForCausalLM.from_pretrained
    sizes = {
        "tp": {"tp_size": ctx.world},
        "ep": {"tp_size": ctx.world, "ep_size": ctx.world},
        "fsdp": {"fsdp_size": ctx.world},
    }[plan]
    oracle = load(folder / "0", dtype=ctx.dtype).to(ctx.device).train()
    model = load(
        folder / "0", dtype=ctx.dtype, distributed_config=DistributedConfig(**sizes)
    ).train()
    rows = {"input_layouts": Shard(0), "output_layouts": Shard(0), "grad_average": True}
    ids = ctx.randint(VOCABULARY, (2 * ctx.world, 8))
    check(model, oracle, (ids,), call=logits, **(rows if plan == "fsdp" else {}))
