# Re-identification on Market-1501, with camera 6 unseen. Give --data.path.
# Every network is the same, and trains for two epochs: 15 rounds of 40 batches in all. None scores mirror images.
title: Re-identification on Market-1501
options: --config market --trainer.warmup_rounds 2 --trainer.checkpoint_every 5
methods:
  Pooled: >
    --config model/stripes --model.both_sides false --config method/centralized --trainer.rounds 15
    --trainer.local_steps 40
  FedAvg: --config model/stripes --model.both_sides false --config method/fedavg --trainer.rounds 15
  FedBN: --config model/stripes --model.both_sides false --config method/fedbn --trainer.rounds 15
  FedCVU: >
    --config model/stripes --model.both_sides false --config method/fedcvu --trainer.rounds 15
    --trainer.callbacks.CVAlign.warmup_rounds 2
  LoRA: --config model/stripes --model.both_sides false --config method/lora --trainer.rounds 15
  LoRA, rank 32: >
    --config model/stripes --model.both_sides false --config method/lora --trainer.rounds 15
    --trainer.callbacks.LoRA.rank 32 --trainer.callbacks.LoRA.scale 16
  Finetune: --config method/finetune --model.both_sides false --trainer.rounds 16
  Ridge: --config method/ridge
references: [Pooled]
baseline: FedAvg
scores: [unseen/mAP, unseen/cmc1, uncalibrated/mAP, seen/mAP]
