# FedCVU and three baselines on twelve blocks, where clients differ strongly: each has two or three of the
# eleven actions, from one camera. Each method has three trials on the validation subject. Give --data.path.
title: FedCVU where clients differ strongly
options: >
  --config nixmas --config model/narrow --data.deal_by_label true --trainer.evaluate_every 5
  --trainer.checkpoint_every 30
methods:
  FedAvg: --config method/fedavg
  FedCVU:
    config: method/fedcvu
    tune: {trainer.callbacks.CVAlign.warmup_rounds: [0, 10, 20]}
  FedBN: --config method/fedbn
  FedProx:
    config: method/fedprox
    tune: {trainer.callbacks.mu: [0.01, 0.1, 1.0]}
tune:
  trials: 3
  over: {model.lr: [2.0e-3, 4.0e-3, 8.0e-3]}
  options: --data.val_subjects mustafa --trainer.evaluate_every 30  # he is in no fold's test set
  seeds: [100]
folds:
  cameras 4 and 5: --data.unseen_cameras [4,5] --data.test_subjects [rk,tola]
  cameras 5 and 1: --data.unseen_cameras [5,1] --data.test_subjects [jerome,apu]
  cameras 1 and 2: --data.unseen_cameras [1,2] --data.test_subjects [daniel,engin]
  cameras 2 and 3: --data.unseen_cameras [2,3] --data.test_subjects [rk,jerome]
  cameras 3 and 4: --data.unseen_cameras [3,4] --data.test_subjects [tola,engin]
baseline: FedAvg
