seed: 0
model: distilbert/distilgpt2  # A name on the Hugging Face Hub, or a folder.
text: null  # A UTF-8 file. By default, the reference pages that come with Python.
context: 64
val_samples: 16
steps: 60
warmup: 5
eval_every: 20
lr: 2e-3
batch_size: 4
lora:
  r: 8
  lora_alpha: 16
  lora_dropout: 0.05
  fan_in_fan_out: true  # GPT-2 stores its weights transposed.
prompt: The "for" statement

runmgr:
  best_metric: eval_loss
  slurm:
    time: "1:00:00"
