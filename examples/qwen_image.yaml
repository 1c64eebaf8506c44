model: Qwen/Qwen-Image
prompt: a spotted cow and a brown horse
size: 1328x1328  # its makers' square; the pipeline's own default is 1024x1024
