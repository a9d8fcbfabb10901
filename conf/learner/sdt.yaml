defaults:
  - /hydra/options/sdt@_here_ # mftorch.settings.LearnerSettings
  - _self_

_target_: mftorch.SDT
