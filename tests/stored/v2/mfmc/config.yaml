seed: 0
device: cpu
threads: 1
progress: false
budget:
  episodes: 1
  steps: null
  seconds: null
eval:
  episodes: 1
  points: null
method: learner
compare:
  seeds: 20
  baselines:
  - high_only
  - cheap_only
  - pooled
  - fine_tuned
env:
  sources: null
  low: null
  target: null
  gamma: null
  horizon: null
  workers: null
  _target_: mftorch.envs.puddle_drift_task
learner:
  epsilon: 0.1
  round_episodes: null
  iterations: 6
  trace: 0.9
  low_steps: 200
  draws: 2
  calibrate: true
  control_variate: true
  returns: true
  _target_: mftorch.MFMC
q:
  width: 3
  centres: 6
  steps: 5
  batch_size: 256
  learning_rate: 0.01
  caution: 1.0
  _target_: mftorch.Network
  network: null
