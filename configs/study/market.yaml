# Re-identification on Market-1501, with camera 6 unseen. Give --data.path.
# Every network is the same, and trains for two epochs: 15 rounds of 40 batches in all.
title: Re-identification on Market-1501
options: --config market --trainer.warmup_rounds 2
methods:
  Pooled: --config model/stripes --config method/centralized --trainer.rounds 15 --trainer.local_steps 40
  FedAvg: --config model/stripes --config method/fedavg --trainer.rounds 15
  FedBN: --config model/stripes --config method/fedbn --trainer.rounds 15
  FedCVU: --config model/stripes --config method/fedcvu --trainer.rounds 15 --trainer.callbacks.CVAlign.warmup_rounds 2
  LoRA: --config model/stripes --config method/lora --trainer.rounds 15
  Finetune: --config method/finetune --trainer.rounds 16
  Ridge: --config method/ridge
references: [Pooled]
baseline: FedAvg
scores: [unseen/mAP, unseen/cmc1, uncalibrated/mAP, seen/mAP]
