# A sparse model from scratch with today's recipe, on one node of 8 GPUs with 80 GB each. Its values are customary ones,
# and have not been tuned. modern-small.yaml is the same recipe at a size that runs anywhere.
name: modern
model:
  family: hy_v3
  layers: 24
  hidden: 2048
  heads: 16
  kv_heads: 4
  head_dim: 128
  ffn: 6144
  rope_theta: 1e6
  moe: {experts: 64, top_k: 6, ffn: 768, bias_update_rate: 1e-3}
data:
  train: [data/corpus] # Your corpus: text, JSONL, Parquet or Megatron files.
  tokenizer: data/tokenizer.json
  seq_len: 32768
  reset_documents: true
train:
  tokens: 1e11
  global_batch: 128
  micro_batch: 1
  batch_ramp: {from: 16, steps: 2000}
  z_loss: 1e-4
  precision: bf16
  recompute: selective
optimizer: {type: muon, lr: 1e-3, min_lr: 1e-5, weight_decay: 0.1, warmup_steps: 1000, decay: wsd, cooldown_steps: 4000}
parallel: {data: 2, context: 4, expert: 8, zero: 1}
# A cool-down can be forked from any of the checkpoints that stay.
checkpoint: {every: 250, keep_every: 2000}
recovery: {on_spike: rollback}
