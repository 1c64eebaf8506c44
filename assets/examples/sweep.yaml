# Two prompts, four weights of "red" and two seeds: sixteen pictures.
version: 2
model: demo:dit
sweep:
  seed: 1-2
  reweight.red: [0, 0.5, 1, 4]
prompts:
  - a red circle and a blue square
  - a yellow cross and a red square
