# modern.yaml, shrunk to train on Muster's own manual in under a minute: muster run examples/modern-small.yaml
name: modern-small
model:
  family: hy_v3
  layers: 3
  hidden: 64
  heads: 4
  kv_heads: 2
  head_dim: 16
  ffn: 128
  moe: {experts: 8, top_k: 2, ffn: 32, bias_update_rate: 1e-3}
data: {train: ["../docs/*.md"], eval: [../README.md], seq_len: 256, reset_documents: true}
train: {tokens: 1.5e5, global_batch: 4, micro_batch: 2, batch_ramp: {from: 2, steps: 20}, z_loss: 1e-4}
optimizer: {type: muon, lr: 1e-2, min_lr: 1e-4, warmup_steps: 10, decay: wsd}
parallel: {context: 2, expert: 2, zero: 1}
