include: [clips, method/scaffold]
model: {init_args: {width: 4, depth: 1}}
data: {init_args: {feature_frames: 2, unseen_cameras: 3, test_subjects: s2}}
trainer: {rounds: 1, run_dir: run}
