# Fine-tunes Hy-MT2-30B-A3B on conversations, on 8 GPUs, with ZeRO 3 and the optimiser in host memory. Master weights
# and moments take 361 GB there. hunyuan-small.yaml is the same recipe at a size that runs anywhere.
name: hy-mt2
model:
  preset: hy-mt2-30b-a3b
  from: models/Hy-MT2-30B-A3B # The Hugging Face folder, which gives the tokenizer too.
data:
  train: [translations.jsonl] # Replace it with your own conversations.
  chat:
    template: model
    variables: {is_training: true, reasoning_effort: no_think} # A row's own reasoning_effort wins.
  seq_len: 8192
train:
  steps: 50
  global_batch: 8
  micro_batch: 1
  precision: bf16
  recompute: full
optimizer: {beta2: 0.999, weight_decay: 0, lr: 1e-5, min_lr: 1e-6, warmup_ratio: 0.01}
parallel: {data: 8, zero: 3, offload: true}
checkpoint: {every: 50}
