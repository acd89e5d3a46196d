# pengcheng.yaml, shrunk to train on Muster's own manual in seconds: muster run examples/pengcheng-small.yaml
name: pengcheng-small
model: {preset: pengcheng-7b, layers: 3, hidden: 48, heads: 4, vocab: 257, max_positions: 48}
data:
  train: ["../docs/*.md"]
  eval: [../README.md]
  seq_len: 48
  reset_documents: true
train:
  steps: 30
  global_batch: 8
  micro_batch: 2
  precision: fp16
  loss_scale: {initial: 65536, window: 200}
optimizer: {bias_correction: false, beta2: 0.98, lr: 5e-3, min_lr: 5e-4, warmup_steps: 3, decay_from: start}
parallel: {tensor: 2, pipeline: 2, stage_layers: [2, 1]}
eval: {every: 15, max_rows: 16}
