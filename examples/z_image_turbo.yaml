model: Tongyi-MAI/Z-Image-Turbo
prompt: a spotted cow and a brown horse
