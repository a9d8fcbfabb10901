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
  high: FrozenLake-v1
  sources: null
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
  iterations: null
  trace: 0.9
  _target_: mftorch.MC
q:
  unseen: null
  _target_: mftorch.models.table.Table
