# Fine-tunes Hy-MT2-1.8B on conversations, on one GPU. For the 7B model take the preset hy-mt2-7b, a global_batch of 2
# and parallel: {data: 2, zero: 3}. hunyuan-dense-small.yaml is the same recipe at a size that runs anywhere.
name: hy-mt2-dense
model:
  preset: hy-mt2-1.8b
  from: models/Hy-MT2-1.8B # The Hugging Face folder, which gives the tokenizer and the chat template too.
data:
  train: [translations.jsonl] # Replace it with your own conversations.
  seq_len: 4096
train: {steps: 30, global_batch: 1, micro_batch: 1, precision: bf16, recompute: full}
optimizer: {beta2: 0.999, weight_decay: 0, lr: 1e-5, min_lr: 1e-6, warmup_ratio: 0.01}
checkpoint: {every: 30}
