"""Small Hugging Face models with random weights."""

import pytest
from library_case import VOCABULARY, need, placed

# Looked up at collection, so that they are imported once, before the ranks are forked.
transformers = need("transformers", "'transformers>=5'")
GPT2, Llama = transformers.GPT2LMHeadModel, transformers.LlamaForCausalLM
Mixtral = transformers.MixtralForCausalLM

COMMON = {"vocab_size": VOCABULARY, "initializer_range": 0.1, "use_cache": False}
DECODER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}


def llama(ctx, **options):
    return placed(ctx, Llama(Llama.config_class(**COMMON, **DECODER, **options)))


def mixtral(ctx, **options):
    model = Mixtral(Mixtral.config_class(**COMMON, **DECODER, num_local_experts=4, **options))
    model.set_experts_implementation("eager")  # the grouped matmul has no float64
    return placed(ctx, model)


def gpt2(ctx):
    sizes = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 16}
    config = GPT2.config_class(**COMMON, **sizes, **NO_DROPOUT, bos_token_id=0, eos_token_id=0)
    return placed(ctx, GPT2(config))


def distilgpt2(ctx):
    from huggingface_hub import snapshot_download

    files = ["config.json", "model.safetensors"]
    try:
        folder = snapshot_download("distilbert/distilgpt2", allow_patterns=files)
    except Exception as error:  # each HTTP library has its own errors
        pytest.skip(f"cannot download distilbert/distilgpt2: {error!r:.200}")
    model = GPT2.from_pretrained(folder, use_cache=False, **NO_DROPOUT)
    return model.to(ctx.device, ctx.dtype)


def logits(model, ids):
    return model(ids).logits


def next_token_loss(model, batch):
    # Divided by the number of labels on this rank, the ranks' mean would not be the batch's loss.
    ids, labels = batch
    return model(ids, labels=labels, num_items_in_batch=ids.numel()).loss
