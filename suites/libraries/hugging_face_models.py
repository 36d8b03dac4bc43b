"""Small Hugging Face models with random weights."""

import pytest
from library_case import VOCABULARY, need, placed

# Looked up at collection, so that they are imported once, before the ranks are forked.
transformers = need("transformers", "'transformers>=5'")
GPT2, Llama = transformers.GPT2LMHeadModel, transformers.LlamaForCausalLM
Mixtral = transformers.MixtralForCausalLM

# With weights of this size the attention scores differ by about 1, so that attention matters.
WIDTH = 32
COMMON = {"vocab_size": VOCABULARY, "initializer_range": WIDTH**-0.5}
DECODER = {
    "hidden_size": WIDTH,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def llama(ctx, **options):
    return placed(ctx, Llama(Llama.config_class(**COMMON, **DECODER, **options)))


def mixtral(ctx):
    return placed(ctx, Mixtral(Mixtral.config_class(**COMMON, **DECODER, num_local_experts=4)))


def gpt2(ctx):
    sizes = {"n_embd": WIDTH, "n_layer": 2, "n_head": 4, "n_positions": 16}
    config = GPT2.config_class(**COMMON, **sizes, bos_token_id=0, eos_token_id=0)
    return placed(ctx, GPT2(config))


def distilgpt2(ctx):
    from huggingface_hub import snapshot_download

    files = ["config.json", "model.safetensors"]
    try:
        folder = snapshot_download("distilbert/distilgpt2", allow_patterns=files)
    except Exception as error:  # each HTTP library has its own errors
        pytest.skip(f"cannot download distilbert/distilgpt2: {error!r:.200}")
    model = GPT2.from_pretrained(folder)
    return model.to(ctx.device, ctx.dtype)


def logits(model, ids):
    return model(ids).logits


def next_token_loss(model, batch):
    # Divided by the number of labels on this rank, the ranks' mean would not be the batch's loss.
    ids, labels = batch
    return model(ids, labels=labels, num_items_in_batch=ids.numel()).loss
