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
  high: CartPole-v1
  sources: null
  low: CartPole-v1
  target: null
  gamma: null
  horizon: 12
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
  iterations: 6
  trace: 0.9
  low_steps: 100
  draws: 1
  calibrate: true
  control_variate: true
  _target_: mftorch.MFMC
q:
  width: 3
  centres: 4
  steps: 5
  batch_size: 256
  learning_rate: 0.01
  caution: 1.0
  _target_: mftorch.Network
  network: null
