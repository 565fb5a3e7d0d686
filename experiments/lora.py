"""Fine-tunes a pretrained language model with LoRA, by the Trainer of Transformers.

It needs:  pip install ".[transformers]" peft
"""

from pathlib import Path
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

import runmgr
from runmgr.integrations.transformers import Trainer


def main(run: runmgr.Run) -> None:
    hp = run.hparams
    text = Path(hp.text).read_text(encoding="utf-8-sig") if hp.text else "\n".join(topics.values())
    tokenizer = AutoTokenizer.from_pretrained(hp.model)
    tokens = torch.tensor(tokenizer(" ".join(text.split()), verbose=False).input_ids)
    tokenizer.pad_token = tokenizer.eos_token
    samples = [{"input_ids": w, "labels": w} for w in tokens.unfold(0, hp.context, hp.context)]

    lora = LoraConfig(task_type="CAUSAL_LM", **hp.lora)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(hp.model), lora)
    args = TrainingArguments(
        output_dir=str(run.path / "adapter"),
        seed=hp.seed,
        max_steps=hp.steps,
        learning_rate=hp.lr,
        warmup_steps=hp.warmup,
        per_device_train_batch_size=hp.batch_size,
        logging_steps=5,
        eval_on_start=True,
        eval_strategy="steps",
        eval_steps=hp.eval_every,
        save_steps=hp.eval_every,
        save_total_limit=1,
        load_best_model_at_end=True,
        use_cpu=run.device.type == "cpu",
    )
    trainer = Trainer(
        model,
        args,
        train_dataset=samples[: -hp.val_samples],
        eval_dataset=samples[-hp.val_samples :],
        processing_class=tokenizer,
    )
    trainer.train()
    trainer.save_model()

    prompt = tokenizer(hp.prompt, return_tensors="pt").to(run.device)
    written = model.eval().generate(**prompt, max_new_tokens=30, do_sample=True, use_cache=True)
    print(tokenizer.decode(written[0]))
