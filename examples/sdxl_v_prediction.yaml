# A single file. Its header says that it predicts v, from zero terminal SNR.
model: Laxhar/noobai-XL-Vpred-1.0/NoobAI-XL-Vpred-v1.0.safetensors
parts: {vae: madebyollin/sdxl-vae-fp16-fix}
loras: [nerijs/pixel-art-xl/pixel-art-xl.safetensors:0.8]
scheduler: Euler  # its makers advise against other samplers, and against Karras spacing
args: {guidance_rescale: 0.2}
prompt: a spotted cow beside green apples
negative: blurry
steps: 28
guidance: 4.5
seed: 1
