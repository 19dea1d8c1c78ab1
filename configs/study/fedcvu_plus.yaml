# fedcvu_plus without each of its parts, on NIXMAS's five folds. Give --data.path.
# Rows built from FedCVU's overlays have CV-Align's warm-up and, unless they drop them, mandatory blocks.
title: The parts of FedCVU+ on NIXMAS
options: --config nixmas --trainer.evaluate_every 2 --trainer.checkpoint_every 10
methods:
  FedCVU+: --config method/fedcvu_plus
  No server step: >
    --config method/quantize --trainer.callbacks.bits 2 --config method/fedcvu --trainer.callbacks.staleness 1
    --trainer.callbacks.sketch_width 256 --trainer.callbacks.weak_weight 0
  No VS-Norm or CV-Align: >
    --trainer.lr_scale 0.5 --config method/fedavgm --trainer.callbacks.lr 2 --trainer.callbacks.momentum 0.3
    --config method/quantize --trainer.callbacks.bits 2 --config method/sla --trainer.callbacks.staleness 1
    --trainer.callbacks.sketch_width 256 --trainer.callbacks.weak_weight 0
  No server step or mandatory blocks: >
    --config method/quantize --trainer.callbacks.bits 2 --config method/fedcvu --trainer.callbacks.staleness 1
    --trainer.callbacks.sketch_width 256 --trainer.callbacks.weak_weight 0 --trainer.callbacks.mandatory 0
  No VS-Norm, CV-Align or mandatory blocks: >
    --trainer.lr_scale 0.5 --config method/fedavgm --trainer.callbacks.lr 2 --trainer.callbacks.momentum 0.3
    --config method/quantize --trainer.callbacks.bits 2 --config method/sla --trainer.callbacks.staleness 1
    --trainer.callbacks.sketch_width 256 --trainer.callbacks.weak_weight 0 --trainer.callbacks.mandatory 0
  No SLA or rounding: >
    --trainer.lr_scale 0.5 --config method/fedavgm --trainer.callbacks.lr 2 --trainer.callbacks.momentum 0.3
    --config method/vs_norm --config method/cv_align
  Ridge: --config method/ridge
folds:
  cameras 4 and 5: --data.unseen_cameras [4,5] --data.test_subjects [rk,tola]
  cameras 5 and 1: --data.unseen_cameras [5,1] --data.test_subjects [jerome,apu]
  cameras 1 and 2: --data.unseen_cameras [1,2] --data.test_subjects [daniel,engin]
  cameras 2 and 3: --data.unseen_cameras [2,3] --data.test_subjects [rk,jerome]
  cameras 3 and 4: --data.unseen_cameras [3,4] --data.test_subjects [tola,engin]
baseline: FedCVU+
