# hunyuan-lora.yaml, shrunk to adapt the model of hunyuan-small.yaml in seconds:
#   muster run examples/hunyuan-small.yaml && muster run examples/hunyuan-lora-small.yaml
name: hunyuan-lora-small
model: {from: runs/hunyuan-small}
lora: {rank: 8, alpha: 16, dropout: 0.1, targets: [q_proj, k_proj, v_proj, o_proj]}
data:
  train: [translations.jsonl]
  chat: {template: hunyuan} # Bytes come with no template of their own.
  seq_len: 192
train: {steps: 30, global_batch: 4, micro_batch: 2, precision: bf16, recompute: full}
optimizer: {beta2: 0.999, weight_decay: 0, lr: 1e-2, min_lr: 1e-3, warmup_ratio: 0.05}
parallel: {data: 2, zero: 2}
