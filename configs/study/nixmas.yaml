# FedCVU's comparison and ablation, on NIXMAS's five folds. Give --data.path.
# Both blocks of this network are mandatory, so SLA has nothing to choose. study/fedcvu has twelve.
title: Actions on NIXMAS
options: --config nixmas --trainer.evaluate_every 2 --trainer.checkpoint_every 10
methods:
  Pooled: --config method/centralized
  FedAvg: --config method/fedavg
  FedProx: --config method/fedprox
  SCAFFOLD: --config method/scaffold
  MOON: --config method/moon
  FedBN: --config method/fedbn
  FedDyn: --config method/feddyn
  FedOpt: --config method/fedopt
  FedProto: --config method/fedproto
  FedRep: --config method/fedrep
  HeteroFL: --config method/heterofl
  FedBuff: --config method/fedbuff
  FedCVU: --config method/fedcvu
  FedCVU+: --config method/fedcvu_plus
  Ridge: --config method/ridge
  Linear ridge: --config method/ridge --model.random_features 0
  No VS-Norm: --config method/cv_align --config method/sla
  No CV-Align: --config method/vs_norm --config method/sla
  No SLA: --config method/vs_norm --config method/cv_align
folds:
  cameras 4 and 5: --data.unseen_cameras [4,5] --data.test_subjects [rk,tola]
  cameras 5 and 1: --data.unseen_cameras [5,1] --data.test_subjects [jerome,apu]
  cameras 1 and 2: --data.unseen_cameras [1,2] --data.test_subjects [daniel,engin]
  cameras 2 and 3: --data.unseen_cameras [2,3] --data.test_subjects [rk,jerome]
  cameras 3 and 4: --data.unseen_cameras [3,4] --data.test_subjects [tola,engin]
references: [Pooled]
tables:
  Baselines:
    methods: [Pooled, FedAvg, FedProx, SCAFFOLD, MOON, FedBN, FedDyn, FedOpt, FedProto, FedRep, HeteroFL, FedBuff,
      FedCVU, FedCVU+, Ridge, Linear ridge]
    baseline: FedAvg
  Ablation:
    methods: [FedCVU, No VS-Norm, No CV-Align, No SLA, Ridge]
    baseline: FedCVU
