# Re-identification on Market-1501, with camera 6 unseen. Give --data.path.
title: Re-identification on Market-1501
options: --config market --trainer.checkpoint_every 10
methods:
  Untrained: --model.lr 0 --trainer.rounds 1 --trainer.local_steps 1
  Pooled: --config method/centralized
  FedAvg: --config method/fedavg
  FedCVU: --config method/fedcvu
  FedCVU+: --config method/fedcvu_plus
  Ridge: --config method/ridge
references: [Untrained, Pooled]
baseline: FedAvg
scores: [unseen/mAP, unseen/cmc1, uncalibrated/mAP, seen/mAP]
