# Trains adapters on the attention of Hy-MT2-30B-A3B, on 8 GPUs that each hold the frozen weights, which take 60 GB.
# hunyuan-lora-small.yaml is the same recipe at a size that runs anywhere.
name: hy-mt2-lora
model:
  preset: hy-mt2-30b-a3b
  from: models/Hy-MT2-30B-A3B # The Hugging Face folder, which gives the tokenizer too.
lora: {rank: 64, alpha: 128, dropout: 0.1, targets: [q_proj, k_proj, v_proj, o_proj]}
data:
  train: [translations.jsonl] # Replace it with your own conversations.
  chat:
    template: model
    variables: {is_training: true, reasoning_effort: no_think} # A row's own reasoning_effort wins.
  seq_len: 8192
train: {steps: 200, global_batch: 8, micro_batch: 1, precision: bf16, recompute: full}
optimizer: {beta2: 0.999, weight_decay: 0, lr: 1e-5, min_lr: 1e-6, warmup_ratio: 0.01}
parallel: {data: 8, zero: 2}
checkpoint: {every: 100}
