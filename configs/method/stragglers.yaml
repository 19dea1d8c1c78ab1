# Beside any method: a simulated clock, on which a quarter of the clients compute and send ten times slower.
trainer:
  clock: {slow_share: 0.25, slowdown: 10.0}
