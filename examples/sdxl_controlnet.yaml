# Bring two pictures: edges.png, white lines on black, and style.png.
model: stabilityai/stable-diffusion-xl-base-1.0
parts: {controlnet: diffusers/controlnet-canny-sdxl-1.0}
control: edges.png:0.5
ip_adapter: h94/IP-Adapter/sdxl_models/ip-adapter_sdxl.safetensors
reference: style.png:0.4
prompt: a spotted cow and a brown horse
processors:
  - name: regions
    regions: {spotted cow: [0, 0, 0.5, 1], brown horse: [0.5, 0, 1, 1]}
steps: 30
seed: 1
