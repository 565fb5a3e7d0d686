"""Tiny Hugging Face models, built from configs so that nothing is downloaded."""

import pytest
import torch

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

TOKENS = torch.arange(48).view(8, 6) * 7 % 19


def gpt2(kind="GPT2LMHeadModel", seed=0, **options):
    """Its head is tied to its embedding."""
    torch.manual_seed(seed)
    sizes = {"vocab_size": 19, "n_positions": 16, "n_embd": 8, "n_layer": 1, "n_head": 2}
    quiet = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    tokens = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    return getattr(transformers, kind)(transformers.GPT2Config(**sizes | quiet | tokens | options))


def mixtral(seed=0):
    """Its files have a tensor for each expert, where the model has one for all."""
    torch.manual_seed(seed)
    config = transformers.MixtralConfig(
        vocab_size=19,
        hidden_size=8,
        intermediate_size=12,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_local_experts=12,
    )
    return transformers.MixtralForCausalLM(config)


def lora(**options):
    return peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, **options)


def adapted(config=None, seed=0, **options):
    """Over the same base each time, which lies in the folder `base`."""
    gpt2().save_pretrained("base")
    base = transformers.GPT2LMHeadModel.from_pretrained("base")
    torch.manual_seed(seed)
    return peft.get_peft_model(base, config or lora(task_type="CAUSAL_LM"), **options)


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=TOKENS).logits
