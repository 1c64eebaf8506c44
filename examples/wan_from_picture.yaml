# Bring photo.png. The clip has the model's own 121 frames of 1280x704, at 24 a second.
model: Wan-AI/Wan2.2-TI2V-5B-Diffusers
image: photo.png
prompt: the horse turns its head
seed: 1
