# Any Gymnasium environment or pair, or logs alone. The options are those of mftorch.Task.
defaults:
  - /hydra/options/task@_here_
  - _self_

_target_: mftorch.Task
