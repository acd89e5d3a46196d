# PanGu-alpha 2.6B from scratch, on 32 GPUs. pangu-small.yaml is the same recipe at a size that runs anywhere.
name: pangu-2.6b
model:
  preset: pangu-2.6b
  final_norm: last # The original's build without a pipeline has before_top_query.
data:
  train: [data/pangu/train] # Your corpus: text, JSONL or Megatron files.
  tokenizer: data/pangu/vocab.model
  eod_id: 9
  reset_documents: true
train:
  epochs: 1
  global_batch: 64
  micro_batch: 16
  precision: fp16
  recompute: full
  loss_scale: {initial: 4294967296, window: 1000}
optimizer:
  # MindSpore's AdamWeightDecay and its cosine, which starts under the warm-up.
  bias_correction: false
  beta2: 0.95
  lr: 1e-4
  min_lr: 1e-6
  warmup_steps: 2000
  decay_from: start
  decay_steps: 80000
parallel: {data: 4, tensor: 8, zero: 3, embedding: replicated}
checkpoint: {every: 1000}
