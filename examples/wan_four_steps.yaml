# Each of the two denoisers has a LoRA of its own.
model: Wan-AI/Wan2.2-T2V-A14B-Diffusers
loras:
  - lightx2v/Wan2.2-Lightning/Wan2.2-T2V-A14B-4steps-lora-rank64-Seko-V1.1/high_noise_model.safetensors@transformer
  - lightx2v/Wan2.2-Lightning/Wan2.2-T2V-A14B-4steps-lora-rank64-Seko-V1.1/low_noise_model.safetensors@transformer_2
# The LoRAs were trained for the timesteps 1000, 937.5, 833.3 and 625. diffusers spaces its steps
# otherwise than their makers do, so it takes these values in place of their shift of 5.
scheduler: FlowMatchEulerDiscreteScheduler:shift=2.5094,shift_terminal=0.625
steps: 4
guidance: 1
args: {guidance_scale_2: 1}
prompt: a brown horse trots beside a spotted cow
processors: [piecewise]
seed: 1
