# Fights in real surveillance clips, with each of five cameras unseen in turn.
# Give --data.path: the manifest that benchmarks/fights.py writes.
title: Fights in scenes that never trained
methods:
  Flow alone: --config clips --config method/ridge --data.encoder fedcv.video.FlowEncoder
  Clips: --config clips --config method/ridge
  Scenes: --config scenes --config method/ridge
folds:
  camera 1: --data.unseen_cameras 1
  camera 2: --data.unseen_cameras 2
  camera 3: --data.unseen_cameras 3
  camera 4: --data.unseen_cameras 4
  camera 5: --data.unseen_cameras 5
baseline: Flow alone
