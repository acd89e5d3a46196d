# hunyuan.yaml, shrunk to train from scratch in seconds: muster run examples/hunyuan-small.yaml
name: hunyuan-small
model:
  preset: hy-mt2-30b-a3b
  layers: 2
  hidden: 48
  heads: 4
  kv_heads: 2
  head_dim: 16
  ffn: 96
  vocab: 257
  moe: {experts: 4, top_k: 2, ffn: 24}
data:
  train: [translations.jsonl]
  chat: {template: hunyuan} # Bytes come with no template of their own.
  seq_len: 192
train:
  steps: 30
  global_batch: 4
  micro_batch: 2
  precision: bf16
  recompute: full
optimizer: {beta2: 0.999, weight_decay: 0, lr: 1e-2, min_lr: 1e-3, warmup_ratio: 0.05}
parallel: {data: 2, zero: 3, offload: true}
