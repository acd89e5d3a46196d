# hunyuan-dense.yaml, shrunk to train from scratch in seconds: muster run examples/hunyuan-dense-small.yaml
name: hunyuan-dense-small
model: {preset: hy-mt2-1.8b, layers: 2, hidden: 48, heads: 4, kv_heads: 2, head_dim: 16, ffn: 96, vocab: 257}
data:
  train: [translations.jsonl]
  chat: {template: hunyuan} # Bytes come with no template of their own.
  seq_len: 192
train: {steps: 30, global_batch: 4, micro_batch: 2, precision: bf16, recompute: full}
optimizer: {beta2: 0.999, weight_decay: 0, lr: 1e-2, min_lr: 1e-3, warmup_ratio: 0.05}
