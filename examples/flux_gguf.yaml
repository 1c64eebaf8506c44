# For a 12 GB card: a denoiser of 6.8 GB and a 4-bit T5, which take turns on it.
# pip install '.[gguf,bitsandbytes]'.
model: city96/FLUX.1-dev-gguf/flux1-dev-Q4_K_S.gguf
base: black-forest-labs/FLUX.1-dev
quantize: nf4@text_encoder_2
prompt: a spotted cow and a brown horse
processors:
  - {name: nag, negative: blurry}
seed: 1
