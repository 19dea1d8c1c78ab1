# FedCVU on twelve blocks: the score against SLA's budget, and its ablations, on NIXMAS's five folds. Give --data.path.
# The budget of method/fedcvu is 0.5 here. At 1, SLA selects every block, which is the ablation without it.
title: FedCVU on twelve blocks
options: --config nixmas --config model/narrow --trainer.evaluate_every 5 --trainer.checkpoint_every 30
methods:
  FedAvg: --config method/fedavg
  FedCVU:
    config: method/fedcvu
    grid: {trainer.callbacks.budget: [0.4, 0.5, 0.8, 1.0]}
  No VS-Norm: --config method/cv_align --config method/sla
  No CV-Align: --config method/vs_norm --config method/sla
  FedCVU+: --config method/fedcvu_plus
folds:
  cameras 4 and 5: --data.unseen_cameras [4,5] --data.test_subjects [rk,tola]
  cameras 5 and 1: --data.unseen_cameras [5,1] --data.test_subjects [jerome,apu]
  cameras 1 and 2: --data.unseen_cameras [1,2] --data.test_subjects [daniel,engin]
  cameras 2 and 3: --data.unseen_cameras [2,3] --data.test_subjects [rk,jerome]
  cameras 3 and 4: --data.unseen_cameras [3,4] --data.test_subjects [tola,engin]
tables:
  Budget:
    methods: [FedAvg, FedCVU, FedCVU+]
    baseline: FedAvg
  Ablation:
    methods: [FedCVU, No VS-Norm, No CV-Align]
    baseline: FedCVU, trainer.callbacks.budget=0.5
