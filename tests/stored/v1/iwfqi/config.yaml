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
  high: MountainCar-v0
  sources:
  - _target_: mftorch.Rollout
    env: MountainCar-v0
    steps: 40
  low: null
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
  fill: 0
  correct: true
  weigh: true
  max_weight: 10.0
  _target_: mftorch.IWFQI
q:
  width: 3
  centres: 4
  steps: 5
  batch_size: 256
  learning_rate: 0.01
  caution: 1.0
  _target_: mftorch.Network
  network: null
