defaults:
  - /hydra/options/built_in@_here_
  - _self_

_target_: mftorch.envs.synthetic_task
states: null # null is the paper's smaller size: 200 states and 8 actions
actions: null
snr_db: null # the simulator's signal-to-noise ratio; null is -3
seed: ${seed} # each seed has its own MDP
