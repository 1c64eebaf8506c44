version: 1
model: demo:dit
parts: {}
loras: []
embeddings: []
tidy_pictures: true
args: {}
advised: true
emphasis: true
chunks: true
processors:
- name: Piecewise
  during: [0.0, 1.0]
  warmup_steps: 0.2
  warmup_layers: 0.07
  min_tokens: 0
  check_rows: 0
  precision: full
  density: 0.125
  variant: grouped
  regroup_every: 4
  refine: true
