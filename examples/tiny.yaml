# A byte model of Muster's own manual, on four ranks. It trains in under a minute: muster run examples/tiny.yaml
name: tiny
model: {family: llama, layers: 2, hidden: 96, heads: 4}
data: {train: [../docs/*.md], eval: [../README.md], tokenizer: bytes, seq_len: 64}
train: {steps: 200, global_batch: 16, micro_batch: 4}
optimizer: {lr: 3e-3, min_lr: 3e-4, warmup_steps: 20}
parallel: {data: 2, pipeline: 2}
checkpoint: {every: 50}
