# pangu.yaml, shrunk to train on Muster's own manual in seconds: muster run examples/pangu-small.yaml
name: pangu-small
model: {preset: pangu-2.6b, layers: 2, hidden: 48, heads: 4, vocab: 257, max_positions: 48}
data:
  train: ["../docs/*.md"]
  seq_len: 48
  reset_documents: true
train:
  steps: 30
  global_batch: 8
  micro_batch: 4
  precision: fp16
  recompute: full
optimizer: {bias_correction: false, beta2: 0.95, lr: 5e-3, min_lr: 5e-4, warmup_steps: 3, decay_from: start}
parallel: {data: 2, tensor: 2, zero: 3, embedding: replicated}
