# Optical flow, a pretrained video model, and both, on NIXMAS's five folds. Give --data.path.
title: Encoders on NIXMAS
options: --config nixmas --config method/ridge
methods:
  Ridge on flow:
  Ridge on X-CLIP: --config model/xclip
  Ridge on both: --config model/flow_xclip
folds:
  cameras 4 and 5: --data.unseen_cameras [4,5] --data.test_subjects [rk,tola]
  cameras 5 and 1: --data.unseen_cameras [5,1] --data.test_subjects [jerome,apu]
  cameras 1 and 2: --data.unseen_cameras [1,2] --data.test_subjects [daniel,engin]
  cameras 2 and 3: --data.unseen_cameras [2,3] --data.test_subjects [rk,jerome]
  cameras 3 and 4: --data.unseen_cameras [3,4] --data.test_subjects [tola,engin]
baseline: Ridge on flow
