defaults:
  - /hydra/options/built_in@_here_
  - _self_

_target_: mftorch.envs.puddle_shared_task
