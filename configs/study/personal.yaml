# Global and personalised methods on NIXMAS's five folds, each tuned with the same number of trials. Give --data.path.
title: Personalised methods on NIXMAS
options: --config nixmas --trainer.evaluate_every 30 --trainer.checkpoint_every 10
methods:
  Alone: --config method/alone
  FedAvg: --config method/fedavg --config method/rivals --trainer.callbacks.alone false
  FedBN: --config method/fedbn --config method/global_scores
  FedPer: --config method/fedper
  Ditto:
    config: method/ditto
    tune: {trainer.callbacks.pull: {low: 0.01, high: 3.0}}
  FedCVU: --config method/fedcvu --config method/global_scores
  Ridge:
    options: --config method/ridge --model.lr 0  # nothing trains, so there is no learning rate to tune
    tune: {model.random_features: [0, 512, 2048, 4096]}
tune:
  trials: 4
  over: {model.lr: {low: 2.0e-3, high: 1.6e-2}}
  options: --data.val_subjects mustafa  # who is in no fold's test set
  score: [val/seen/top1, val/unseen/top1]
folds:
  cameras 4 and 5: --data.unseen_cameras [4,5] --data.test_subjects [rk,tola]
  cameras 5 and 1: --data.unseen_cameras [5,1] --data.test_subjects [jerome,apu]
  cameras 1 and 2: --data.unseen_cameras [1,2] --data.test_subjects [daniel,engin]
  cameras 2 and 3: --data.unseen_cameras [2,3] --data.test_subjects [rk,jerome]
  cameras 3 and 4: --data.unseen_cameras [3,4] --data.test_subjects [tola,engin]
scores: [seen/top1, global/seen/top1, unseen/top1]
baseline: FedAvg
