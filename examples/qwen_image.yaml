model: Qwen/Qwen-Image
prompt: a spotted cow and a brown horse
