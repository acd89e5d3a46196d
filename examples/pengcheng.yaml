# PengCheng-Mind 7B from scratch, on 32 GPUs. pengcheng-small.yaml is the same recipe at a size that runs anywhere.
name: pengcheng-7b
model:
  preset: pengcheng-7b # Add `vocab: 125952` for the multilingual tokenizer.
data:
  train: [data/pengcheng/train] # Your corpus: text, JSONL or Megatron files.
  eval: [data/pengcheng/valid]
  tokenizer: data/pengcheng/tokenizer.model
  eod_id: 2
  reset_documents: true
train:
  epochs: 1
  global_batch: 64 # 16 micro-batches for each data rank.
  micro_batch: 1
  precision: fp16
  loss_scale: {initial: 2097152, window: 200}
optimizer:
  # MindSpore's AdamWeightDecay and its cosine, which starts under the warm-up.
  bias_correction: false
  beta2: 0.98
  lr: 6e-5
  min_lr: 1e-6
  warmup_steps: 1000
  decay_from: start
  decay_steps: 150000
parallel: {data: 4, tensor: 2, pipeline: 4, stage_layers: [7, 9, 9, 7], zero: 1}
checkpoint: {every: 300}
eval: {every: 300}
