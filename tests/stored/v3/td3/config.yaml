seed: 0
device: cpu
threads: 1
progress: false
budget:
  episodes: 1
  steps: null
  seconds: null
eval:
  episodes: null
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
  high: Pendulum-v1
  sources: null
  low: Pendulum-v1
  target: null
  gamma: null
  horizon: 20
  workers: null
  state_map: null
  action_levels: null
  action_mask: null
  periodic: null
  observation_names: null
  score: null
  _target_: mftorch.Task
learner:
  epsilon: 0.1
  round_episodes: null
  iterations: null
  solver: td3
  trace: 0.9
  low_steps: 1000
  draws: 8
  calibrate: true
  control_variate: true
  returns: true
  _target_: mftorch.MFMC
q:
  width: 8
  centres: 128
  steps: 700
  batch_size: 256
  learning_rate: 0.01
  caution: 1.0
  _target_: mftorch.Auto
  network: null
