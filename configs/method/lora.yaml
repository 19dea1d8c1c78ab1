# LoRA: the model is frozen, and only low-rank adapters and the head train and travel. It needs the lora extra.
trainer:
  callbacks+:
    - class_path: callbacks.lora.LoRA
