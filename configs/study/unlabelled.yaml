# Labels on one of NIXMAS's three training cameras: is it worth adding the other two? Give --data.path.
title: Unlabelled cameras on NIXMAS
options: --config nixmas
methods:
  Ridge, left out: --config method/ridge --data.skip_unlabelled true --data.num_clients 4
  Ridge, added: --config method/ridge
  Left out: >
    --config method/fedcvu_plus --trainer.evaluate_every 2 --trainer.checkpoint_every 10
    --data.skip_unlabelled true --data.num_clients 4
  Added as equals: --config method/fedcvu_plus --trainer.evaluate_every 2 --trainer.checkpoint_every 10
  Added with LabelsFirst: >
    --config method/fedcvu_plus --trainer.evaluate_every 2 --trainer.checkpoint_every 10 --config method/labels_first
folds:
  camera 1 labelled: --data.unseen_cameras [4,5] --data.test_subjects [rk,tola] --data.unlabelled_cameras [2,3]
  camera 2 labelled: --data.unseen_cameras [5,1] --data.test_subjects [jerome,apu] --data.unlabelled_cameras [3,4]
  camera 3 labelled: --data.unseen_cameras [1,2] --data.test_subjects [daniel,engin] --data.unlabelled_cameras [4,5]
  camera 4 labelled: --data.unseen_cameras [2,3] --data.test_subjects [rk,jerome] --data.unlabelled_cameras [5,1]
  camera 5 labelled: --data.unseen_cameras [3,4] --data.test_subjects [tola,engin] --data.unlabelled_cameras [1,2]
tables:
  Ridge:
    methods: ["Ridge, left out", "Ridge, added"]
    baseline: Ridge, left out
  FedCVU+:
    methods: [Left out, Added as equals, Added with LabelsFirst, "Ridge, added"]
    baseline: Left out
scores: [unseen/top1, unseen/top5]
