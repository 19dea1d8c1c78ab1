# FedCVU's comparison and ablation, on WARD's three choices of unseen camera. Give --data.path.
title: Re-identification on WARD
options: --config ward --trainer.evaluate_every 2 --trainer.checkpoint_every 10
methods:
  Untrained: --model.lr 0 --trainer.rounds 1
  Pooled: --config method/centralized
  FedAvg: --config method/fedavg
  FedProx: --config method/fedprox
  SCAFFOLD: --config method/scaffold
  MOON: --config method/moon
  FedBN: --config method/fedbn
  FedDyn: --config method/feddyn
  FedOpt: --config method/fedopt
  FedCVU: --config method/fedcvu
  FedCVU+: --config method/fedcvu_plus
  Ridge: --config method/ridge
  No VS-Norm: --config method/cv_align --config method/sla
  No CV-Align: --config method/vs_norm --config method/sla
  No SLA: --config method/vs_norm --config method/cv_align
folds:
  camera 1: --data.unseen_cameras [1]
  camera 2: --data.unseen_cameras [2]
  camera 3: --data.unseen_cameras [3]
references: [Untrained, Pooled]
tables:
  Baselines:
    methods: [Untrained, Pooled, FedAvg, FedProx, SCAFFOLD, MOON, FedBN, FedDyn, FedOpt, FedCVU, FedCVU+, Ridge]
    baseline: FedAvg
  Ablation:
    methods: [FedCVU, No VS-Norm, No CV-Align, No SLA, Ridge]
    baseline: FedCVU
