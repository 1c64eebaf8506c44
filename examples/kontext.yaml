# Bring photo.png. Kontext's weights look like FLUX.1-dev's, so `base` says which they are.
model: black-forest-labs/FLUX.1-Kontext-dev/flux1-kontext-dev.safetensors
base: black-forest-labs/FLUX.1-Kontext-dev
image: photo.png
prompt: make the apples green
guidance: 2.5
seed: 1
