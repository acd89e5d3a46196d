# Trains adapters on the attention of Hy-MT2-1.8B, on one GPU. For the 7B model take the preset hy-mt2-7b.
# hunyuan-dense-lora-small.yaml is the same recipe at a size that runs anywhere.
name: hy-mt2-dense-lora
model:
  preset: hy-mt2-1.8b
  from: models/Hy-MT2-1.8B # The Hugging Face folder, which gives the tokenizer and the chat template too.
lora: {rank: 64, alpha: 128, dropout: 0.05, targets: [q_proj, k_proj, v_proj, o_proj]}
data:
  train: [translations.jsonl] # Replace it with your own conversations.
  seq_len: 4096
train: {steps: 30, global_batch: 1, micro_batch: 1, precision: bf16, recompute: full}
optimizer: {beta2: 0.999, weight_decay: 0, lr: 2e-4, min_lr: 1e-5, warmup_ratio: 0.01}
checkpoint: {every: 30}
