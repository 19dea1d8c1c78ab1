options: --config clips --data.path clips.csv --data.cache_dir cache --data.feature_frames 2 --model.width 4 --model.depth 2 --data.unseen_cameras 3 --data.test_subjects s2 --trainer.rounds 2
methods: [fedavg, fedprox]
baseline: fedavg
