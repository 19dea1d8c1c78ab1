# The runs on validation data that chose the defaults of method/fedcvu, on twelve blocks. Give --data.path.
title: FedCVU's defaults
options: >
  --config nixmas --config model/narrow --data.batch_size 20 --data.drop_last false --trainer.local_steps null
  --trainer.local_epochs 5 --data.val_subjects mustafa --trainer.evaluate_every 15 --trainer.checkpoint_every 30
methods:
  FedAvg: --config method/fedavg
  CV-Align: --config method/cv_align
  No warm-up: --config method/cv_align --trainer.callbacks.warmup_rounds 0
  Fresh prototypes: --config method/cv_align --trainer.callbacks.warmup_rounds 0 --trainer.callbacks.momentum 0
  Temperature 0.05: --config method/cv_align --trainer.callbacks.warmup_rounds 0 --trainer.callbacks.temperature 0.05
  Temperature 1: --config method/cv_align --trainer.callbacks.warmup_rounds 0 --trainer.callbacks.temperature 1
  Weight 0.2: --config method/cv_align --trainer.callbacks.warmup_rounds 0 --model.loss_weights.cv_align 0.2
  FedCVU: --config method/fedcvu
  Threshold 0.05: --config method/fedcvu --trainer.callbacks.agreement_threshold 0.05
  No weak share: --config method/fedcvu --trainer.callbacks.agreement_threshold 0.05 --trainer.callbacks.weak_share 0
  Decisions every round: >
    --config method/fedcvu --trainer.callbacks.agreement_threshold 0.05 --trainer.callbacks.weak_share 0
    --trainer.callbacks.decision_interval 1 --trainer.callbacks.sketch_width 128
seeds: [100]
scores: [val/unseen/top1, val/seen/top1]
baseline: FedAvg
